"""A training batch as plain arrays: features once an image, word ids for each caption."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from raycap.data.cache.index import Samples
from raycap.data.loader.pixels import PixelLoader
from raycap.data.loader.sampler import ReadTask
from raycap.models.skeleton_key.vocabulary import END, PAD, UNKNOWN, Vocabularies
from raycap.text.decompose import Decomposition


@dataclass(frozen=True)
class Batch:
    features: np.ndarray  # fp16 [images, L, D], or in a live phase uint8 [images, S, S, 3].
    image: np.ndarray  # [captions] The image that each caption describes.
    skeleton: np.ndarray  # [captions, T] Ids, then END, then PAD.
    attributes: np.ndarray  # [captions, T, A] Likewise for each skeleton word; empty if flat.
    sentence: np.ndarray  # [captions] Each sentence of a paragraph is a caption. This is its place.
    weight: float = 1.0
    references: list[list[Decomposition]] | None = None  # Each image's texts, with every word.
    advantage: np.ndarray | None = None  # [captions] Multiplies each one's loss.


def read_batches(
    vocabularies: Vocabularies,
    shape: tuple[int, int],
    max_words: int,
    task: ReadTask,
    photos: PixelLoader | None = None,
    references: bool = False,
) -> Iterator[Batch]:
    blank = photos.blank() if photos else np.zeros((1, *shape), np.float16)
    for rows in task.read(photos):
        batch = collate(rows, vocabularies, max_words) if rows else _placeholder(blank)
        if rows and references:
            batch = replace(batch, references=[row.parses for row in rows.parsed])
        yield batch


def collate(rows: Samples, vocabularies: Vocabularies, max_words: int) -> Batch:
    return batch_of(rows.features, [row.parses for row in rows.parsed], vocabularies, max_words)


def batch_of(
    features: np.ndarray,
    by_image: list[list[Decomposition]],
    vocabularies: Vocabularies,
    max_words: int,
) -> Batch:
    """A sequence cut to `max_words` gets no END, which would teach the model to stop early."""
    texts = [(n, text.sentences()) for n, own in enumerate(by_image) for text in own]
    parses = [parse for _, text in texts for parse in text]
    image, place = np.array([(n, place) for n, text in texts for place in range(len(text))]).T
    flat = "attributes" not in vocabularies
    sentences = [parse.words() if flat else parse.skeleton for parse in parses]
    skeleton = _padded([_ids(words, vocabularies, "skeleton", max_words) for words in sentences])
    if flat:
        return Batch(features, image, skeleton, np.empty((*skeleton.shape, 0), np.int64), place)
    attributes = _attribute_ids(parses, vocabularies, skeleton.shape[1], max_words)
    return Batch(features, image, skeleton, attributes, place)


def _placeholder(blank: np.ndarray) -> Batch:
    """For a worker with no share of a short batch: it must still take the step with the others."""
    return Batch(
        features=blank,
        image=np.array([0]),
        skeleton=np.array([[UNKNOWN, END]]),
        attributes=np.array([[[END], [PAD]]]),
        sentence=np.array([0]),
        weight=0.0,
    )


def _ids(words: list[str], vocabularies: Vocabularies, part: str, max_words: int) -> list[int]:
    return vocabularies[part].encode(words[:max_words]) + [END] * (len(words) <= max_words)


def _attribute_ids(
    parses: list[Decomposition], vocabularies: Vocabularies, steps: int, max_words: int
) -> np.ndarray:
    described = [
        (caption, time, _ids(words, vocabularies, "attributes", max_words) if words else [END])
        for caption, parse in enumerate(parses)
        for time, words in enumerate(parse.attributes[:max_words])
    ]
    captions, times, sequences = zip(*described, strict=True)
    padded = _padded(sequences)
    ids = np.full((len(parses), steps, padded.shape[1]), PAD, np.int64)
    ids[captions, times] = padded
    return ids


def _padded(sequences: Sequence[list[int]]) -> np.ndarray:
    lengths = np.array(list(map(len, sequences)))
    padded = np.full((len(sequences), lengths.max()), PAD, np.int64)
    padded[np.arange(lengths.max()) < lengths[:, None]] = list(chain.from_iterable(sequences))
    return padded
