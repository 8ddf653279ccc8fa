"""Word cosines: what the image encoder's text tower knows of each word, added to its logit.

SigLIP was trained to give an image and its text a high cosine, so it knows which words fit a
picture before the decoder has seen one caption. The words' vectors are stored with the decoder,
and captioning needs no text tower. A token without a vector has a cosine of 0.

Shapes: C channels, H hidden units, and V tokens.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.skeleton_key.vocabulary import Vocabulary
from raycap.models.vision.word_vectors import WordVectors

_LEAST_SPREAD = 0.01


class WordCosines(nn.Module):
    words: Tensor
    mean_image: Tensor

    def __init__(self, tokens: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("words", torch.zeros(tokens, channels))
        self.register_buffer("mean_image", torch.zeros(channels))
        self.gate = nn.Linear(hidden, 1)

    def fill(self, vocabulary: Vocabulary, found: WordVectors) -> None:
        """All words have much in common, and so have all images. Only the rest tells them apart."""
        images = F.layer_norm(found.images, found.images.shape[-1:])  # As the decoder sees them.
        self.mean_image.copy_(images.mean(0))
        vectors = F.normalize(found.vectors - found.vectors.mean(0))
        spread = (self._centred(images) @ vectors.T).std(correction=0).clamp(min=_LEAST_SPREAD)
        rows = dict(zip(found.words, vectors / spread, strict=True))
        for word in rows.keys() & vocabulary.words:
            self.words[vocabulary.ids_of(word)] = rows[word]

    def forward(self, embeddings: Tensor) -> Tensor:
        """[images, C] -> [images, V], scaled so that their variance on the training images is 1."""
        return self._centred(embeddings) @ self.words.T

    def mean_of(self, tokens: list[int], embedding: np.ndarray) -> float:
        """The mean cosine of some tokens with one image, whose embedding [C] is the encoder's."""
        image = F.layer_norm(torch.tensor(embedding[None]).to(self.words), embedding.shape)
        return (self._centred(image) @ self.words[tokens].T).mean().item()

    def gated(self, readout: Tensor, cosines: Tensor) -> Tensor:
        """The logits' term. The gate can open for a noun, and shut for an article."""
        return 2 * self.gate(readout).sigmoid() * cosines  # Half open, it passes them as they are.

    @torch.no_grad()
    def initialise(self, weight: Tensor, std: float) -> None:
        """Start a layer's rows [V, width] at the words' principal components.

        Similar words then start alike, so a rare word gains from what a common one has learned.
        """
        known = self.words.any(1)
        if known.any():
            left, sizes, _ = torch.linalg.svd(self.words[known], full_matrices=False)
            components = (left * sizes)[:, : weight.shape[1]]
            scale = std / components.square().mean().sqrt()
            weight[known, : components.shape[1]] = scale * components

    def _centred(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings - self.mean_image)
