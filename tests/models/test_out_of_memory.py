import numpy as np
import pytest
import torch

from raycap.config import EncoderConfig
from raycap.models.out_of_memory import DeviceOutOfMemory, in_parts_that_fit
from raycap.models.vision.encoder import ImageEncoder


class SmallDevice(ImageEncoder):
    room = 3

    def forward(self, pixels):
        if len(pixels) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return pixels[:, 0].float()


def test_a_batch_is_halved_until_it_fits_and_that_size_is_kept():
    tried = []

    def work(part):
        tried.append(len(part))
        if len(part) > 3:
            raise torch.OutOfMemoryError
        return part

    assert in_parts_that_fit(work, "abcdefghij") == ["abc", "def", "ghi", "j"]
    assert tried == [10, 5, 3, 3, 3, 1]


@pytest.mark.parametrize("form", [list, np.asarray, torch.tensor])
def test_an_encoder_gives_the_same_features_in_parts_or_a_clear_error(form):
    encoder = SmallDevice(EncoderConfig(size=16))
    pixels = np.random.default_rng(0).integers(256, size=(11, 16, 16, 3), dtype=np.uint8)
    np.testing.assert_array_equal(encoder.encode(form(pixels)), pixels[:, 0])
    encoder.room = 0
    with pytest.raises(DeviceOutOfMemory, match="even one image"):
        encoder.encode(form(pixels))
