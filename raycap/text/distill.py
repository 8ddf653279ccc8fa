"""Train a chunker to imitate a slower parser, and measure how well it does."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from raycap.errors import RaycapError
from raycap.plaintext import decode_text
from raycap.progress import Progress
from raycap.text.chunker import Chunker, ChunkerModel, train_chunker, write_model
from raycap.text.decompose import Parser, Span, decompose
from raycap.text.parsers import load_parser
from raycap.text.tokens import tokenize
from raycap.text.trees import read_tree, repair_phrases

_HELD_OUT_SHARE = 0.1
_TEACHER_BATCH = 512


class Example(NamedTuple):
    image: str
    tokens: list[str]
    words: list[str]
    phrases: list[Span]


def distill(source: Path, out: Path, parser: str | None = None) -> dict[str, float | int]:
    """Train on trees, or on captions that `parser` parses; write `out`; return the agreement."""
    if not source.exists():
        raise RaycapError(f"{source} does not exist. Name a file of trees or captions.")
    files = sorted(filter(Path.is_file, source.glob("[!.]*"))) if source.is_dir() else [source]
    # Fail before the training, not after it.
    if out.is_dir() or not out.parent.is_dir():
        raise RaycapError(f"Cannot write {out}: --out must be a file in a folder that exists.")
    if out.exists() and any(out.samefile(file) for file in files):
        raise RaycapError(f"{out} is one of the input files. Choose another --out.")
    examples = _from_captions(files, parser) if parser else _from_trees(files)
    model, figures = train_and_measure(examples, str(source))
    write_model(model, out)
    return figures


def label_with_teacher(
    teacher: Parser, captions: Iterable[tuple[str, list[str]]]
) -> Iterator[Example]:
    """Parse (image id, tokens) pairs with the teacher, as training examples for a chunker."""
    remaining = iter(captions)
    while batch := list(islice(remaining, _TEACHER_BATCH)):
        parses = teacher.chunk_all([tokens for _, tokens in batch])
        for (image, tokens), (words, phrases) in zip(batch, parses, strict=True):
            yield _example(image, tokens, words, phrases)


def train_and_measure(
    examples: Iterable[Example], source: str
) -> tuple[ChunkerModel, dict[str, float | int]]:
    train, held_out = _split([example for example in examples if example.words], source)
    model = train_chunker((example.tokens, example.phrases) for example in train)
    return model, {
        "train_captions": len(train),
        "held_out_captions": len(held_out),
        "held_out_images": len({example.image for example in held_out}),
        **_agreement(Chunker(model), held_out),
    }


def _lines(files: list[Path]) -> Iterator[tuple[str, str, str]]:
    """The place, image id and text of each line. The id is empty where there is none."""
    for file in files:
        try:
            lines = decode_text(file.read_bytes(), file).split("\n")
        except OSError as error:
            raise RaycapError(f"Cannot read {file}: {error.strerror}. Check the file.") from error
        for number, line in enumerate(lines, 1):
            place = f"{file}, line {number}"
            image, text = line.split("\t", 1) if "\t" in line else ("", line)
            if line.strip():
                # Flickr's caption files number an image's captions as NAME#0 to NAME#4.
                yield place, image.partition("#")[0], text


def _from_trees(files: list[Path]) -> Iterator[Example]:
    for place, image, text in _lines(files):
        try:
            tree = read_tree(text)
        except ValueError as error:
            raise RaycapError(
                f"{place}: not a tree, because {error}. Give one bracketed tree a line, "
                "or add --parser if these are captions."
            ) from error
        yield _example(image, tree.tokens, *repair_phrases(tree))


def _from_captions(files: list[Path], parser: str) -> Iterator[Example]:
    captions = []
    for place, image, text in _lines(files):
        if text.startswith(("(ROOT ", "(S (", "(TOP ")):
            raise RaycapError(f"{place}: this is a tree, not a caption. Leave out --parser.")
        captions.append((image, tokenize(text)))
    with Progress("distill", len(captions), "captions") as progress:
        for example in label_with_teacher(load_parser(parser), captions):
            progress.advance()
            yield example


def _example(image: str, tokens: list[str], words: list[str], phrases: list[Span]) -> Example:
    # Without an id, use the words, so that a repeated caption cannot be in both splits.
    return Example(image or " ".join(words), tokens, words, phrases)


def _split(examples: list[Example], source: str) -> tuple[list[Example], list[Example]]:
    images = sorted({e.image for e in examples}, key=lambda name: (zlib.crc32(name.encode()), name))
    if len(images) < 2:
        raise RaycapError(
            f"{source} has captions for {len(images)} image(s), too few to hold any out. "
            "Give at least 2; a useful chunker takes thousands."
        )
    held_out = set(images[: max(1, round(len(images) * _HELD_OUT_SHARE))])
    train = [example for example in examples if example.image not in held_out]
    if not any(example.phrases for example in train):
        raise RaycapError(f"{source} has no noun phrases to learn from. They must be labelled NP.")
    return train, [example for example in examples if example.image in held_out]


def _agreement(chunker: Chunker, examples: list[Example]) -> dict[str, float]:
    exact = shared = total = 0
    parses = chunker.chunk_all([example.tokens for example in examples])
    for example, (words, phrases) in zip(examples, parses, strict=True):
        exact += decompose(words, phrases) == decompose(example.words, example.phrases)
        shared += len(set(phrases) & set(example.phrases))
        total += len(phrases) + len(example.phrases)
    return {
        "exact_decomposition": exact / len(examples),
        "chunk_f1": 2 * shared / total if total else 1.0,
    }
