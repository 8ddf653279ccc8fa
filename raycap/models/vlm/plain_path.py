"""The plain path: the model's own `forward` and `generate`, from pixels, an image at a time.

It fits any architecture, as only `generate` knows how to reorder each one's cache. It is several
times slower than the fast path.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, LogitsProcessor, LogitsProcessorList, StoppingCriteriaList

from raycap.models.generation.constrained_search import ConstrainedSearch
from raycap.models.generation.search import NEG_INF, score_tokens, suppress_tokens
from raycap.models.vlm.backbone import Template
from raycap.models.vlm.decoding import Scored, Steering
from raycap.models.vlm.inputs import unpack

_PROMPTS_KEPT = 64
# With its prompt's token type, a caption would see its own future.
_CAPTION_TOKEN_TYPE = {"paligemma": 1}


class _Rescoring(LogitsProcessor):
    """Calls `rescore(logits, so_far)` with the tokens that follow the prompt."""

    def __init__(self, rescore: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.rescore = rescore
        self.prompt_length = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        self.prompt_length = self.prompt_length or input_ids.shape[1]
        return self.rescore(scores, input_ids[:, self.prompt_length :])


class PlainPath:
    def __init__(self, network: Any, template: Template) -> None:
        self.network, self.template = network, template
        self._contexts = LRUCache[str | None, Tensor](_PROMPTS_KEPT)
        for part in network.modules():  # BLIP-2 leaves `generate` to its language model.
            if isinstance(part, GenerationMixin):
                part.generation_config.eos_token_id = template.ends
                part.generation_config.pad_token_id = template.ends[0]
                part.generation_config.forced_eos_token_id = None  # It would hide a cut.

    def logits(
        self, features: Tensor, captions: list[list[list[int]]], prompt: str | None
    ) -> Iterator[Tensor]:
        """[tokens, V] in pieces, for each token of each caption of each image, in order."""
        for row, of_image in zip(features.cpu().numpy(), captions, strict=True):
            yield self.image_logits(unpack(row), of_image, prompt)

    def image_logits(
        self, image: Image.Image, captions: list[list[int]], prompt: str | None
    ) -> Tensor:
        rows = [torch.tensor(ids, device=self.network.device) for ids in captions]
        tokens = pad_sequence(rows, batch_first=True, padding_value=self.template.ends[0])
        real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        inputs = self._inputs(image, prompt)
        is_encoder_decoder = self.network.config.is_encoder_decoder
        if is_encoder_decoder:
            inputs["decoder_input_ids"] = self.context(prompt)
        elif not self.template.is_chat:
            inputs["input_ids"] = self.context(prompt)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        batch = {name: torch.cat([x] * len(rows)) for name, x in inputs.items()}
        if is_encoder_decoder:
            batch["decoder_input_ids"] = torch.cat([batch["decoder_input_ids"], tokens], dim=1)
        else:
            batch = {name: self._continued(name, x, tokens, real) for name, x in batch.items()}
        logits = self.network(**batch, use_cache=False).logits
        return logits[:, -1 - tokens.shape[1] : -1][real.bool()]

    def _continued(self, name: str, values: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        """That input, lengthened for the captions if it has a value for each token."""
        length = tokens.shape[1]
        if name == "input_ids":
            return torch.cat([values, tokens], dim=1)
        if name == "attention_mask":
            return torch.cat([values, real], dim=1)
        if name == "cross_attention_mask":
            return torch.cat([values, values[:, -1:].repeat_interleave(length, dim=1)], dim=1)
        if name.endswith("token_type_ids"):
            kind = _CAPTION_TOKEN_TYPE.get(self.network.config.model_type, 0)
            return F.pad(values, (0, length), value=kind)
        return values

    def generate(
        self, features: Tensor, searches: Sequence[Steering], count: int
    ) -> list[list[list[Scored]]]:
        """[search][image][caption]"""
        images = list(map(unpack, features.cpu().numpy()))
        return [[self._search(image, one, count) for image in images] for one in searches]

    def _search(self, image: Image.Image, steering: Steering, count: int) -> list[Scored]:
        settings, config = steering.settings, steering.generation_config
        steps: list[Tensor] = []

        def rescore(logits: Tensor, so_far: Tensor) -> Tensor:
            scores = score_tokens(logits, so_far, so_far.new_zeros(len(so_far)), config)
            suppress_tokens(scores, so_far, config)
            steps.append(scores.clone())
            return scores

        beams = 1 if settings.top_p else max(settings.skeleton_beam, count)
        options: dict[str, Any] = {"do_sample": bool(settings.top_p), "num_beams": beams}
        options |= {"max_new_tokens": steering.max_tokens, "num_return_sequences": count}
        if settings.top_p:
            options |= {"top_p": settings.top_p, "top_k": 0, "temperature": settings.temperature}
        if beams > 1:
            options |= {"length_penalty": 0.0, "output_scores": True}
        rescoring = _Rescoring(rescore)
        found = self._generate(image, settings.prompt, [rescoring], **options)
        captions = []
        for row, ids in enumerate(found.sequences[:, rescoring.prompt_length :].tolist()):
            length = ids.index(config.tokens.end) if config.tokens.end in ids else len(ids)
            if beams > 1:
                score = found.sequences_scores[row]
            else:
                score = sum(steps[n][row, token] for n, token in enumerate(ids[: length + 1]))
            captions.append((ids[:length], float(score)))
        return captions

    def run(self, search: ConstrainedSearch[Any], features: Tensor, prompt: str | None) -> None:
        """Drive a constrained search on one image's features, by ruling out all other beams."""

        def follow(logits: Tensor, so_far: Tensor) -> Tensor:
            chosen = torch.full_like(logits, NEG_INF)
            if beams := search.live.get(0):
                # Spare rows come last, and may repeat a beam's tokens.
                written = so_far.tolist()
                rows = [written.index(list(beam.tokens)) for beam in beams]
                search.advance(logits[rows])
                for beam in search.live.get(0, ()):
                    chosen[rows[beam.parent], beam.tokens[-1]] = 0
            return chosen

        def is_done(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
            return input_ids.new_full((len(input_ids),), not search.live, dtype=torch.bool)

        self._generate(
            unpack(features.cpu().numpy()),
            prompt,
            [_Rescoring(follow)],
            do_sample=False,
            num_beams=search.rows,
            max_new_tokens=search.config.max_length + 1,
            stopping_criteria=StoppingCriteriaList([is_done]),
        )

    def context(self, prompt: str | None) -> Tensor:
        """The tokens before a caption. Without a chat template, only `generate` knows them."""
        if prompt not in self._contexts:
            blank, device = Image.new("RGB", (224, 224), "gray"), self.network.device
            # It runs once a process, so it must not shift dropout.
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                found = self._generate(blank, prompt, [], max_new_tokens=1, num_beams=1)
            self._contexts[prompt] = found.sequences[:1, :-1]
        return self._contexts[prompt]

    def _generate(
        self, image: Image.Image, prompt: str | None, processors: list[Any], **options: Any
    ) -> Any:
        """The model's `generate`, without the rules against repeats that it was published with."""
        inputs, stated = self._inputs(image, prompt), self.network.generation_config
        # A forced first token, such as Florence-2's <s>, is given: it is no part of the caption.
        if stated.forced_bos_token_id is not None and self.network.config.is_encoder_decoder:
            first = [[stated.decoder_start_token_id, stated.forced_bos_token_id]]
            inputs.setdefault("decoder_input_ids", torch.tensor(first, device=self.network.device))
        return self.network.generate(
            **inputs,
            **options,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            logits_processor=LogitsProcessorList(processors),
            return_dict_in_generate=True,
        )

    def _inputs(self, image: Image.Image, prompt: str | None) -> dict[str, Tensor]:
        device, dtype = self.network.device, self.network.dtype
        return {
            name: x.to(device, dtype if x.is_floating_point() else None)
            for name, x in self.template.inputs(image, prompt).items()
        }
