"""A second family of models, laid out as an installed package. raycap knows nothing of it.

Like a pretrained model it has its own encoder and tokens (bytes), a frozen base that is never
stored, and no attention maps.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from raycap.config import Capabilities, Dial, ModelConfig
from raycap.models.base import CaptionModel
from raycap.models.devices import to_device
from raycap.models.generation.config import PAD, GenerationConfig, SpecialTokens
from raycap.models.generation.search import NucleusSampler, beam_search, sample
from raycap.models.outputs import Hypothesis
from raycap.models.vision.encoder import ImageEncoder

START, END = 256, 257


class ToyConfig(ModelConfig):
    model_path = "toy_family:ToyModel"
    width: int = 256

    @property
    def capabilities(self):
        settings = frozenset({"skeleton_beam", "skeleton_gamma", "top_p", "temperature"})
        dials = {"skeleton_gamma": Dial("Bytes", "fewer bytes", "more bytes")}
        return Capabilities("toy captioner", settings, dials, ({"skeleton_gamma": 1.0},))


class MeanColours(ImageEncoder):
    def forward(self, pixels):
        images = pixels.permute(0, 3, 1, 2) / 128 - 1
        return F.adaptive_avg_pool2d(images, self.config.grid).flatten(2).mT


def collate(captions):
    """The image of each caption, and its bytes."""
    rows = [(n, [*one.text.encode(), END]) for n, own in enumerate(captions) for one in own]
    longest = max(len(ids) for _, ids in rows)
    tokens = [ids + [PAD] * (longest - len(ids)) for _, ids in rows]
    return np.array([n for n, _ in rows]), np.array(tokens)


class ToyModel(CaptionModel):
    encoder_class = MeanColours

    def __init__(self, config, shape):
        super().__init__(config, shape)
        width = config.width
        self.from_image = nn.Linear(shape[0] * shape[1], width)
        self.head = nn.Linear(2 * width, END + 1)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # It stands for published weights, which a real base downloads.
            self.base = nn.Sequential(nn.Embedding(END + 1, width), nn.GRU(width, width))
        self.base.requires_grad_(False)

    def collator(self, max_words):
        return collate

    def forward(self, batch, features):
        image, targets = (to_device(array, self.device) for array in batch.targets)
        inputs = F.pad(targets[:, :-1], (1, 0), value=START).clamp(min=0)
        hidden, seen = self.base(inputs.T)[0], self.start(features)[0][image, 0]
        logits = self.head(torch.cat([hidden, seen.expand_as(hidden)], -1)).permute(1, 2, 0)
        losses = F.cross_entropy(logits, targets, ignore_index=PAD, reduction="none").sum(1)
        if batch.advantages is not None:
            losses = losses * to_device(batch.advantages, self.device)
        return {"caption": (losses.sum(), int((targets != PAD).sum()))}

    @torch.no_grad()
    def generate(self, features, settings, count=1):
        state = self.start(to_device(features, self.device))
        start = self, state, torch.full((len(features),), START, device=self.device)
        config = GenerationConfig(SpecialTokens(END, (START,)), settings.skeleton_gamma, 40, 1)
        if settings.top_p:
            sampler = NucleusSampler(settings.top_p, settings.temperature)
            found = sample(*start, count, config, sampler)
        else:
            found = beam_search(*start, max(settings.skeleton_beam, count), config, count)
        return [
            [
                Hypothesis.of_text(bytes(ids[ids != PAD].tolist()).decode(errors="ignore"), score)
                for ids, score in zip(rows, scores, strict=True)
                if score > -np.inf
            ]
            for rows, scores in zip(found.sequences, found.scores.tolist(), strict=True)
        ]

    # What raycap's searches drive. A state is the image and the hidden state [images, beams, H].

    def start(self, features):
        seen = self.from_image(features.flatten(1).float()).tanh()[:, None]
        return seen, torch.zeros_like(seen)

    def step(self, state, tokens):
        seen, hidden = state
        hidden = self.base[1](self.base[0](tokens)[None], hidden.flatten(0, 1)[None])[1].view_as(
            seen
        )
        return self.head(torch.cat([hidden, seen], -1)).flatten(0, 1), (seen, hidden)

    def reorder(self, state, groups, parents):
        return tuple(x[groups[:, None], parents] for x in state)
