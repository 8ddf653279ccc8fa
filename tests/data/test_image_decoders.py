import random
import time

import pytest

from raycap.data.image_decoders import ImageDecoders
from raycap.data.samples import BadSample


def number_in(content):
    time.sleep(random.random() / 1000)
    if int(content) % 7 == 0:
        raise BadSample("a multiple of seven")
    return int(content)


@pytest.mark.parametrize(("threads", "count"), [(1, 0), (1, 9), (5, 103)])
def test_batches_keep_the_order_and_tell_bad_images(threads, count):
    files = ((n, b"%d" % n) for n in range(count))
    batches = list(ImageDecoders(threads, 224).batches(number_in, files, 10))
    assert all(len(batch) == 10 for batch in batches[:-1])
    found = [(n, x if isinstance(x, int) else str(x)) for batch in batches for n, x in batch]
    assert found == [(n, n if n % 7 else "a multiple of seven") for n in range(count)]


@pytest.mark.parametrize(("file_size", "chunk"), [(1, 4), (5 << 20, 1)])
def test_a_fixed_number_of_chunks_is_read_ahead(file_size, chunk):
    content, read = bytes(file_size), []
    files = ((read.append(n) or n, content) for n in range(100))
    ahead = [len(read) - n for n, _ in ImageDecoders(3, 224).map(len, files)]
    assert max(ahead) == (3 + 1) * chunk


def test_a_fault_of_the_decoder_is_not_taken_for_a_bad_image():
    with pytest.raises(ValueError, match="invalid literal"):
        list(ImageDecoders(2, 224).batches(number_in, [(0, b"x")], 4))
