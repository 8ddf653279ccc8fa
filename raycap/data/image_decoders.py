"""Decoding a stream of image files ahead of the encoder that takes them, in order.

Files go to the decoders in chunks, of which a fixed number is under way. So memory does not depend
on the stream's length, and the decoders rest whenever the encoder is the slower.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from raycap.data.batching import bounded_batches, read_ahead
from raycap.data.samples import BadSample

Label = TypeVar("Label")
Pixels = TypeVar("Pixels")

# A chunk must be worth handing over: four photos to a thread, and more to another process.
_PIXELS_A_CHUNK = 4 * 224 * 224
_REMOTE_CHUNK_FACTOR = 4
_MOST_IMAGES_A_CHUNK = 128
_MOST_BYTES_A_CHUNK = 4 << 20


class ImageDecoders:
    """`count` threads that decode for an encoder of `side` pixels. Streams may share them.

    `remote` wraps a function so that it runs in another process. The threads then only wait.
    """

    def __init__(self, count: int, side: int, remote: Callable[[Any], Any] | None = None) -> None:
        self.count, self._threads = count, ThreadPoolExecutor(count)
        self._decode_chunk = remote(_decode_chunk) if remote else _decode_chunk
        pixels = _PIXELS_A_CHUNK * (_REMOTE_CHUNK_FACTOR if remote else 1)
        self._chunk_size = min(max(pixels // side**2, 1), _MOST_IMAGES_A_CHUNK)

    def map(
        self, decode: Callable[[Any], Pixels], images: Iterable[tuple[Label, Any]]
    ) -> Iterator[tuple[Label, Pixels | BadSample]]:
        """Each label with its image decoded, or with why it cannot be. Labels stay here."""
        under_way: deque[tuple[Sequence[Label], Future[list[Any]]]] = deque()

        def oldest() -> Iterator[tuple[Label, Pixels | BadSample]]:
            labels, decoded = under_way.popleft()
            return zip(labels, decoded.result(), strict=True)

        for chunk in bounded_batches(images, self._chunk_size, _file_size, _MOST_BYTES_A_CHUNK):
            labels, files = zip(*chunk, strict=True)
            under_way.append((labels, self._threads.submit(self._decode_chunk, decode, files)))
            if len(under_way) > self.count:
                yield from oldest()
        while under_way:
            yield from oldest()

    def batches(
        self, decode: Callable[[Any], Pixels], images: Iterable[tuple[Label, Any]], size: int
    ) -> Iterator[list[tuple[Label, Pixels | BadSample]]]:
        """As `map`, in batches. A thread reads `images` while the caller works on a batch."""
        decoded = self.map(decode, images)
        return read_ahead(iter(lambda: list(itertools.islice(decoded, size)), []))


def _decode_chunk(decode: Callable[[Any], Any], images: Sequence[Any]) -> list[Any]:
    results = []
    for image in images:
        try:
            results.append(decode(image))
        except BadSample as error:
            results.append(BadSample(str(error)))  # Without the traceback, which holds the file.
    return results


def _file_size(labelled: tuple[Any, Any]) -> int:
    _, image = labelled
    return len(image) if isinstance(image, bytes) else 0
