"""The plain path: the model's own `forward` and `generate`, from pixels, an image at a time."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteriaList

from raycap.models.generation.constrained_search import ConstrainedSearch
from raycap.models.generation.search import NEG_INF
from raycap.models.vlm.images import unpack
from raycap.models.vlm.steering import Scored, Steering
from raycap.models.vlm.template import Template

_PROMPTS_KEPT = 64
# With its prompt's token type, a caption would see its own future.
_CAPTION_TOKEN_TYPE = {"paligemma": 1}


class _Steer(LogitsProcessor):
    def __init__(self, steering: Steering | None) -> None:
        self.steering, self.context = steering, torch.empty(0, 0)
        self.steps: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        log_p = scores.float().log_softmax(-1)
        if not len(self.context):
            self.context = input_ids[:1]
        if self.steering:
            written = input_ids[:, self.context.shape[1] :]
            self.steering(log_p, written)
            if not written.shape[1]:
                log_p[:, self.steering.template.ends[0]] = NEG_INF
            self.steps.append(log_p.clone())
        return log_p


class _Follow(LogitsProcessor):
    """Makes transformers' beams those of a constrained search, by ruling out all others.

    Only `generate` knows how to reorder every architecture's cache.
    """

    def __init__(self, search: ConstrainedSearch[Any]) -> None:
        self.search, self.start = search, 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        self.start = self.start or input_ids.shape[1]
        # Spare rows come last, and may repeat a beam's tokens.
        written, chosen = input_ids[:, self.start :].tolist(), torch.full_like(scores, NEG_INF)
        if beams := self.search.live.get(0):
            rows = [written.index(list(beam.tokens)) for beam in beams]
            self.search.advance(scores[rows])
            for beam in self.search.live.get(0, ()):
                chosen[rows[beam.parent], beam.tokens[-1]] = 0
        return chosen

    def is_done(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return input_ids.new_full((len(input_ids),), not self.search.live, dtype=torch.bool)


class PlainPath:
    def __init__(self, network: Any, template: Template) -> None:
        self.network, self.template = network, template
        self._context = lru_cache(_PROMPTS_KEPT)(self._find_context)
        network.generation_config.eos_token_id = template.ends
        network.generation_config.pad_token_id = template.ends[0]

    def logits(
        self, features: Tensor, captions: list[list[list[int]]], prompt: str | None
    ) -> Iterator[Tensor]:
        """[tokens, V] in pieces, for each token of each caption of each image in turn."""
        for row, own in zip(features.cpu().numpy(), captions, strict=True):
            yield self.image_logits(unpack(row), own, prompt)

    def image_logits(
        self, image: Image.Image, captions: list[list[int]], prompt: str | None
    ) -> Tensor:
        rows = [torch.tensor(ids, device=self.network.device) for ids in captions]
        tokens = pad_sequence(rows, batch_first=True, padding_value=self.template.ends[0])
        real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        inputs = self._inputs(image, prompt)
        if self.network.config.is_encoder_decoder:
            inputs["decoder_input_ids"], ids = self._context(prompt), "decoder_input_ids"
        else:
            ids = "input_ids"
            if not self.template.is_chat:
                context = self._context(prompt)
                inputs |= {ids: context, "attention_mask": torch.ones_like(context)}
        batch = {name: torch.cat([x] * len(rows)) for name, x in inputs.items()}
        if ids == "input_ids":
            batch |= self._continued(batch, real)
        batch[ids] = torch.cat([batch[ids], tokens], dim=1)
        logits = self.network(**batch, use_cache=False).logits
        return logits[:, -1 - tokens.shape[1] : -1][real.bool()]

    def _continued(self, batch: dict[str, Tensor], real: Tensor) -> dict[str, Tensor]:
        """The other inputs that have a value for each token, lengthened for the captions."""
        longer, length = {}, real.shape[1]
        for name, values in batch.items():
            if name == "attention_mask":
                longer[name] = torch.cat([values, real], dim=1)
            elif name.endswith("token_type_ids"):
                kind = _CAPTION_TOKEN_TYPE.get(self.network.config.model_type, 0)
                longer[name] = F.pad(values, (0, length), value=kind)
            elif name == "cross_attention_mask":
                more = values[:, -1:].repeat_interleave(length, dim=1)
                longer[name] = torch.cat([values, more], dim=1)
        return longer

    def generate(
        self, features: Tensor, searches: Sequence[Steering], count: int
    ) -> list[list[list[Scored]]]:
        """[search][image][caption]"""
        images = list(map(unpack, features.cpu().numpy()))
        return [[self._search(image, one, count) for image in images] for one in searches]

    def run(self, search: ConstrainedSearch[Any], features: Tensor, prompt: str | None) -> None:
        """`features` are one image's."""
        follow = _Follow(search)
        self.network.generate(
            **self._inputs(unpack(features.cpu().numpy()), prompt),
            do_sample=False,
            num_beams=search.rows,
            max_new_tokens=search.config.max_length + 1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            logits_processor=LogitsProcessorList([follow]),
            stopping_criteria=StoppingCriteriaList([follow.is_done]),
        )

    def _search(self, image: Image.Image, steering: Steering, count: int) -> list[Scored]:
        settings, steer = steering.settings, _Steer(steering)
        beams = 1 if settings.top_p else max(settings.skeleton_beam, count)
        options: dict[str, Any] = {"do_sample": bool(settings.top_p), "num_beams": beams}
        if settings.top_p:
            options |= {"top_p": settings.top_p, "top_k": 0, "temperature": settings.temperature}
        if beams > 1:
            options |= {"length_penalty": 0.0, "output_scores": True}
        found = self.network.generate(
            **self._inputs(image, settings.prompt),
            **options,
            max_new_tokens=steering.max_tokens,
            num_return_sequences=count,
            repetition_penalty=1.0,
            no_repeat_ngram_size=settings.no_repeat,
            logits_processor=LogitsProcessorList([steer]),
            return_dict_in_generate=True,
        )
        captions, end = [], self.template.ends[0]
        for row, ids in enumerate(found.sequences[:, steer.context.shape[1] :].tolist()):
            length = ids.index(end) if end in ids else len(ids)
            steps = (
                log_p[row, x] for log_p, x in zip(steer.steps, ids[: length + 1], strict=False)
            )
            score = found.sequences_scores[row] if beams > 1 else sum(steps)
            captions.append((ids[:length], float(score)))
        return captions

    def _inputs(self, image: Image.Image, prompt: str | None) -> dict[str, Tensor]:
        device, dtype = self.network.device, self.network.dtype
        return {
            name: x.to(device, dtype if x.is_floating_point() else None)
            for name, x in self.template.inputs(image, prompt).items()
            if isinstance(x, Tensor)
        }

    def _find_context(self, prompt: str | None) -> Tensor:
        """What precedes a caption. Without a chat template, only `generate` knows."""
        steer, blank = _Steer(None), Image.new("RGB", (224, 224), "gray")
        options = {"max_new_tokens": 1, "logits_processor": LogitsProcessorList([steer])}
        with torch.random.fork_rng():  # It runs once a process, so it must not shift dropout.
            self.network.generate(**self._inputs(blank, prompt), **options, num_beams=1)
        return steer.context.clone()
