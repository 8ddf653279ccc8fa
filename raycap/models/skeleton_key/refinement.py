"""Post-word α maps, kept while the Skel-LSTM is frozen: Eq. 6 costs far more than the step."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.data.loader.batches import Batch
from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.sequence import DecoderOutput
from raycap.models.skeleton_key.skel_lstm import SkelLSTM

_LIMIT_BYTES = 256 << 20


class RefinementCache:
    """It stops growing when full. Every epoch visits every caption, so evicting gains nothing."""

    def __init__(self, decoder: Decoder, limit_bytes: int = _LIMIT_BYTES) -> None:
        self.skeleton, self.room = decoder.skeleton, limit_bytes
        self.maps: dict[bytes, np.ndarray] = {}
        self._unshared: list[bytes] = []

    def refine(self, batch: Batch, output: DecoderOutput, tokens: Tensor) -> Tensor:
        """What SkelLSTM.post_word_alpha gives for the tokens of all of the batch's words."""
        assert isinstance(self.skeleton, SkelLSTM)
        keys = _caption_keys(batch)
        caption = output.packed.row[tokens].cpu().numpy()
        maps = np.empty((len(tokens), output.alpha.shape[1]), np.float32)
        known = np.array([key in self.maps for key in keys])
        if (missing := ~known[caption]).any():
            wanted = tokens[torch.from_numpy(missing).to(tokens.device)]
            maps[missing] = self.skeleton.post_word_alpha(output, wanted).float().cpu().numpy()
        for index, key in enumerate(keys):
            if known[index]:
                maps[caption == index] = self.maps[key]
            elif self._keep(key, maps[caption == index]):
                self._unshared.append(key)
        return torch.from_numpy(maps).to(output.alpha)

    def share(self, all_gather: Callable[[list[Any]], list[Any]]) -> None:
        """Exchange new maps, since the next epoch deals the images to other workers."""
        mine = [(key, self.maps[key]) for key in self._unshared]
        self._unshared = []
        for key, maps in all_gather(mine):
            self._keep(key, maps)

    def _keep(self, key: bytes, maps: np.ndarray) -> bool:
        if key in self.maps or maps.nbytes > self.room:
            return False
        self.maps[key] = maps
        self.room -= maps.nbytes
        return True


def _caption_keys(batch: Batch) -> list[bytes]:
    images = [hashlib.blake2b(features.tobytes(), digest_size=12) for features in batch.features]
    targets = batch.targets
    rows = zip(targets.image, targets.skeleton, targets.sentence, strict=True)
    return [
        images[image].digest() + np.append(words[words != PAD], place).astype(np.int32).tobytes()
        for image, words, place in rows
    ]
