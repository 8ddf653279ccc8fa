"""The fast path: the language model alone, on cached image tokens.

The tokens are taken where the model's own `forward` hands them to its language model, which leaves
the vision tower, the connector and the positions to each architecture.

An image is one sequence, however many captions or beams it has. Each of those sees the prompt
and itself, and its positions start after the prompt, so it gets what it would get alone.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache

from raycap.models.devices import to_device
from raycap.models.generation.config import PAD
from raycap.models.generation.constrained_search import ConstrainedSearch
from raycap.models.generation.search import NEG_INF, NucleusSampler, beam_search, sample
from raycap.models.vlm.backbone import Template
from raycap.models.vlm.decoding import Scored, Steering

_IMAGES_AT_ONCE, _LOGIT_ROWS = 2, 160  # On a CPU, where more would only take memory.
_PROMPTS_KEPT = 64
# A cached row is a token's embedding, then 1 (0 for padding), then its step in position on three
# axes: fp16 would round the positions themselves.
_EXTRA_CHANNELS = 4


class _ReachedDecoder(Exception):
    """Ends a forward pass at the language model."""


@contextlib.contextmanager
def decoder_inputs(decoder: nn.Module, stop: bool) -> Iterator[dict[str, Any]]:
    """Inside, the decoder's keyword arguments are recorded. With `stop`, it does not run."""
    recorded: dict[str, Any] = {}

    def record(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        recorded.update(kwargs)
        if stop:
            raise _ReachedDecoder

    hook = decoder.register_forward_pre_hook(record, with_kwargs=True)
    with hook, contextlib.suppress(_ReachedDecoder):
        yield recorded


def to_rows(recorded: dict[str, Any], span: slice) -> Tensor:
    """The rows to cache [image tokens, hidden + 4], from the decoder's inputs."""
    embeddings = recorded["inputs_embeds"][0].float()
    positions = recorded.get("position_ids")
    if positions is None:
        positions = torch.arange(len(embeddings), device=embeddings.device)
    within = positions.reshape(-1, len(embeddings)).expand(3, -1).T[span] - span.start
    steps = within.diff(dim=0, prepend=torch.zeros_like(within[:1]))
    return torch.cat([embeddings[span], torch.ones_like(steps[:, :1]), steps], dim=1)


def image_tokens(rows: Tensor) -> Tensor:
    """The embeddings [image tokens, hidden] in one image's cached rows."""
    return rows[rows[:, -_EXTRA_CHANNELS] > 0, :-_EXTRA_CHANNELS]


@dataclass(frozen=True)
class DecodingState:
    cache: Any  # Keys and values of the prompt, and of every token that any row was fed.
    visible: Tensor  # [images, rows, cached tokens] The tokens that each row may attend to.
    position: Tensor  # [images] Of the next token.

    def fork(self) -> "DecodingState":
        """A cache replaces its tensors as it grows, so two searches can share them."""
        cache = copy.copy(self.cache)
        cache.layers = list(map(copy.copy, cache.layers))
        return replace(self, cache=cache)


class FastPath:
    def __init__(self, decoder: Any, head: nn.Module, template: Template, axes: int) -> None:
        self.decoder, self.head, self.template, self.axes = decoder, head, template, axes
        # A cached method would be a reference cycle, and keep the base model in memory.
        self._around_image = lru_cache(_PROMPTS_KEPT)(partial(_split_prompt, template))

    def logits(
        self, features: Tensor, captions: list[list[list[int]]], prompt: str | None
    ) -> Iterator[Tensor]:
        """[tokens, V] in pieces, for each token of each caption of each image, in order."""
        for some in _pieces(len(features), _IMAGES_AT_ONCE, features.device):
            hidden = self._hidden(features[some], captions[some], prompt)
            for rows in _pieces(len(hidden), _LOGIT_ROWS, features.device):
                yield self.head(hidden[rows])

    def _hidden(
        self, features: Tensor, captions: list[list[list[int]]], prompt: str | None
    ) -> Tensor:
        """[tokens, hidden] Segment 0 of an image's sequence is the prompt, and n its caption n."""
        if features.is_cpu:  # A GPU would be waited for.
            features = _trimmed(features)
        prefix, places, real, last = self._prefix(features, prompt)
        width = max(sum(map(len, group)) for group in captions)
        layout = np.zeros((3, len(captions), width), np.int64)
        layout[2] = PAD
        for image, group in enumerate(captions):
            fed = [[last, *ids[:-1]] for ids in group]
            columns = [(x, step, n) for n, ids in enumerate(fed, 1) for step, x in enumerate(ids)]
            layout[:, image, : len(columns)] = np.array(columns).T
        tokens, steps, numbers = to_device(layout, features.device)
        embeddings = torch.cat([prefix, self.decoder.get_input_embeddings()(tokens)], dim=1)
        later = places.amax((1, 2))[:, None] + 1 + steps
        positions = torch.cat([places, later[:, :, None].expand(-1, -1, 3)], dim=1)
        segment = torch.cat([torch.where(real, 0, PAD), numbers], dim=1)
        visible = ((segment[:, :, None] == segment[:, None]) | (segment[:, None] == 0)).tril()
        hidden = self._run(embeddings, positions, visible)[:, -width:].flatten(0, 1)
        return hidden.index_select(0, to_device(np.flatnonzero(layout[2] > 0), hidden.device))

    def generate(
        self, features: Tensor, searches: Sequence[Steering], count: int
    ) -> list[list[list[Scored]]]:
        """[search][image][caption]. The searches have one prompt, which is read once."""
        state, last = self._prefill(features, searches[0].settings.prompt)
        return [self._search(state.fork(), last, steering, count) for steering in searches]

    def run(self, search: ConstrainedSearch[Any], features: Tensor, prompt: str | None) -> None:
        """Drive a constrained search on one image's features."""
        search.run(self, *self._prefill(features[None], prompt))

    def _search(
        self, state: DecodingState, last: Tensor, steering: Steering, count: int
    ) -> list[list[Scored]]:
        settings, config = steering.settings, steering.generation_config
        if sampler := NucleusSampler.of(settings):
            found = sample(self, state, last, count, config, sampler)
        else:
            found = beam_search(
                self, state, last, max(settings.skeleton_beam, count), config, count
            )
        return [
            [
                ([token for token in ids if token != PAD], score)
                for ids, score in zip(sequences.tolist(), scores.tolist(), strict=True)
                if score > NEG_INF or sampler
            ]
            for sequences, scores in zip(found.sequences, found.scores, strict=True)
        ]

    def step(self, state: DecodingState, tokens: Tensor) -> tuple[Tensor, DecodingState]:
        images, width, _ = state.visible.shape
        itself = torch.eye(width, dtype=torch.bool, device=tokens.device).expand(images, -1, -1)
        visible = torch.cat([state.visible, itself], dim=2)
        embeddings = self.decoder.get_input_embeddings()(tokens.view(images, width))
        positions = state.position[:, None, None].expand(-1, width, 3)
        logits = self.head(self._run(embeddings, positions, visible, state.cache))
        return logits.flatten(0, 1), DecodingState(state.cache, visible, state.position + 1)

    def reorder(self, state: DecodingState, groups: Tensor, parents: Tensor) -> DecodingState:
        """Beams swap their masks, so no keys or values are copied."""
        if len(groups) < len(state.visible):
            state.cache.batch_select_indices(groups)
        visible = state.visible[groups[:, None], parents]
        return DecodingState(state.cache, visible, state.position[groups])

    def _prefill(self, features: Tensor, prompt: str | None) -> tuple[DecodingState, Tensor]:
        prefix, positions, real, last = self._prefix(_trimmed(features), prompt)
        cache, real = DynamicCache(), real[:, None]
        self._run(prefix, positions, real.expand(-1, real.shape[2], -1).tril(), cache)
        state = DecodingState(cache, real, positions.amax((1, 2)) + 1)
        return state, torch.full_like(state.position, last)

    def _prefix(self, features: Tensor, prompt: str | None) -> tuple[Tensor, Tensor, Tensor, int]:
        """The prompts' embeddings, positions [images, tokens, 3] and which tokens are no padding.

        The prompt's last token is left out, and returned. An image's padding stays in its place,
        as dropping it would wait for a GPU.
        """
        before, after = self._around_image(prompt)
        images, cut = len(features), len(before)
        ids = to_device(np.array(before + after[:-1], np.int64), features.device)
        text = self.decoder.get_input_embeddings()(ids).expand(images, -1, -1)
        places = torch.arange(len(ids), device=ids.device)[None, :, None].expand(images, -1, 3)
        is_real = features[..., -_EXTRA_CHANNELS] > 0
        within = features[..., 1 - _EXTRA_CHANNELS :].long().cumsum(1)
        extent = within.amax((1, 2), keepdim=True) + 1
        image = features[..., :-_EXTRA_CHANNELS].to(text.dtype)
        embeddings = torch.cat([text[:, :cut], image, text[:, cut:]], dim=1)
        positions = torch.cat([places[:, :cut], cut + within, places[:, cut:] + extent], dim=1)
        return embeddings, positions, F.pad(is_real, (cut, len(ids) - cut), value=True), after[-1]

    def _run(
        self, embeddings: Tensor, positions: Tensor, visible: Tensor, cache: Any = None
    ) -> Tensor:
        mask = embeddings.new_zeros(visible.shape).masked_fill_(~visible, NEG_INF)
        output = self.decoder(
            inputs_embeds=embeddings,
            position_ids=positions.permute(2, 0, 1) if self.axes == 3 else positions[..., 0],
            attention_mask=mask[:, None],
            cache=cache,
            use_cache=cache is not None,
        )
        return output.last_hidden_state


def _pieces(count: int, size: int, device: torch.device) -> list[slice]:
    """Slices of `size` for a CPU's cache. A GPU takes all at once, as it pays for each kernel."""
    size = max(size if device.type == "cpu" else count, 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def _trimmed(features: Tensor) -> Tensor:
    """Without the padding that all of these images have. A placeholder keeps one row."""
    return features[:, : max(int((features[..., -_EXTRA_CHANNELS] > 0).sum(1).max()), 1)]


def _split_prompt(template: Template, prompt: str | None) -> tuple[list[int], list[int]]:
    inputs = template.inputs(Image.new("RGB", (224, 224), "gray"), prompt)
    span, ids = template.image_span(inputs), inputs["input_ids"][0]
    return ids[: span.start].tolist(), ids[span.stop :].tolist()
