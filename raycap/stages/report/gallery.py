"""The report's test images: choosing a few, finding their shards, and captioning them again.

They are encoded again, as the cache is read in blocks of 256 images, which can be 200 MB each.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from raycap.data.cache import CachedSample, DatasetIndex
from raycap.data.loader.pixels import read_images
from raycap.data.readers import open_source
from raycap.data.samples import BadSample
from raycap.data.shards import Shard
from raycap.data.shards.shard_set import ShardSet, read_manifest
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.runs import RunFolder
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.parsers import load_parser
from raycap.text.sentences import split_sentences
from raycap.text.tokens import normalise
from raycap.web.attention.explainer import Explainer
from raycap.web.attention.overlay import picture
from raycap.web.report.page import IMAGE_SIDE
from raycap.web.report.summary import Example, RunSummary

_IN_A_GROUP = 8
_UNRANKED = "Test images"
_EXPLAINED = {"Best": 1, "Typical": 2, "Worst": 1, _UNRANKED: 4}

# By a shard's place in the index, then by an image's place in the test set.
_Found = dict[int, dict[int, CachedSample]]


@contextlib.contextmanager
def noting_gaps(summary: RunSummary, part: str) -> Iterator[None]:
    """One lost or damaged file costs the report only the part that needs it."""
    try:
        yield
    except (RaycapError, OSError) as error:
        summary.gaps.append(f"{part} could not be read in full. {error}")
    except KeyError as error:
        summary.gaps.append(f"{part} could not be read in full. A file lacks the field {error}.")


def fill_gallery(summary: RunSummary, run: RunFolder, shards: list[Shard] | None) -> None:
    captionable = summary.index.size("test") if summary.index and summary.model else 0
    groups = choose(summary.ciders, captionable)
    examples = {place: Example("") for places in groups.values() for place in places}
    with noting_gaps(summary, "The test captions"):
        _add_scored(summary, run, examples)
    if summary.index and examples:
        with noting_gaps(summary, "The test images"):
            found = _add_references(summary.index, examples)
            contents = _read_images(found, _find_shards(summary, run, found, shards))
            explained = {p for group, places in groups.items() for p in places[: _EXPLAINED[group]]}
            _add_pictures(summary, run, examples, contents, explained)
    for example in examples.values():
        if example.caption and not example.parsed:
            example.parsed = _parsed(example.caption, summary)
    if any(example.name for example in examples.values()):
        summary.gallery = {group: [examples[p] for p in places] for group, places in groups.items()}


def choose(ciders: np.ndarray | None, images: int) -> dict[str, list[int]]:
    """Places in the test set, by group. No image is in two."""
    if ciders is None or len(ciders) < 3:
        count = min(images if ciders is None else len(ciders), _IN_A_GROUP)
        return {_UNRANKED: list(range(count))}
    order, size = np.argsort(-ciders, kind="stable").tolist(), min(len(ciders) // 3, _IN_A_GROUP)
    middle = (len(order) - size) // 2
    return {"Best": order[:size], "Typical": order[middle:][:size], "Worst": order[::-1][:size]}


def _add_scored(summary: RunSummary, run: RunFolder, examples: dict[int, Example]) -> None:
    if summary.ciders is None:
        return
    results = run.test_captions.read_json()
    if len(results) != len(summary.ciders):
        raise RaycapError(f"{run.test_captions}: has changed. Run `raycap evaluate` again.")
    for place, example in examples.items():
        example.name, example.caption = str(results[place]["image_id"]), results[place]["caption"]
        example.cider = float(summary.ciders[place])
    if "before" in (summary.scores or {}):
        before = run.captions_before.read_json()
        for place, example in examples.items():
            example.before = before[place]["caption"] if len(before) == len(results) else None


def _add_references(index: DatasetIndex, examples: dict[int, Example]) -> _Found:
    """Evaluation wrote its results in the order of the test blocks."""
    found: _Found = {}
    end = 0
    for block in index.blocks("test"):
        start, end = end, end + block.count
        if places := [place for place in examples if start <= place < end]:
            rows = block.read_parsed()
            for place in places:
                row, example = rows[place - start], examples[place]
                example.name, example.references = row.entry.file_name, row.entry.captions
                found.setdefault(index.shards.index(block.files), {})[place] = row
    return found


def _find_shards(
    summary: RunSummary, run: RunFolder, found: _Found, given: list[Shard] | None
) -> list[Shard]:
    """The index has the shards' identities in order, and not their places."""
    assert summary.index
    files = summary.index.shards
    for shards in itertools.chain([given or []], _shard_sets(summary, run)):
        # Shards of drafts come last in the index, and are not in the data's manifest.
        if len(shards) > max(found, default=0) and all(
            files[n].captions.name.startswith(shards[n].identity()) for n in found
        ):
            return shards
    raise RaycapError(
        f"The shards of {summary.data} are gone or have changed. "
        "Repeat the `raycap run` command on the same data, which keeps the model."
    )


def _shard_sets(summary: RunSummary, run: RunFolder) -> Iterator[list[Shard]]:
    # The cache comes first, since opening a folder of loose images means listing them all.
    for folder in (run.cache / "shards").children():
        with contextlib.suppress(RaycapError):
            yield read_manifest(folder).shards
    with contextlib.suppress(RaycapError):
        if isinstance(source := open_source(summary.data, summary.config.data), ShardSet):
            yield source.shards


def _read_images(found: _Found, shards: list[Shard]) -> dict[int, bytes]:
    contents: dict[int, bytes] = {}
    for number, rows in found.items():
        try:
            contents |= zip(rows, read_images(shards[number], list(rows.values())), strict=True)
        except KeyError as error:
            raise RaycapError(f"{shards[number].location}: has lost the image {error}.") from error
    return contents


def _add_pictures(
    summary: RunSummary,
    run: RunFolder,
    examples: dict[int, Example],
    contents: dict[int, bytes],
    explained: set[int],
) -> None:
    for place, content in contents.items():
        try:
            examples[place].image = picture(content, IMAGE_SIDE)
        except BadSample as error:
            raise RaycapError(f"{examples[place].name}: {error}. Its shard has changed.") from error
    if not (summary.model and (settings := summary.scored_decoding)):
        return
    gpu = summary.config.resources.gpu is not False
    explainer = Explainer(ModelFolder(run.model), settings, gpu)
    for place, content in contents.items():
        example = examples[place]
        if summary.capabilities.pretrained and example.caption and place not in explained:
            continue  # It would take seconds, to tell what the parser can.
        features = explainer.encode(content)
        example.explanation = shown = explainer.explain(features) if place in explained else None
        caption = shown.caption if shown else explainer.caption(features)
        # Another device rounds differently, and may find another caption than the one scored.
        if example.caption in (None, caption.text):
            example.parsed = caption


def _parsed(caption: str, summary: RunSummary) -> ParsedCaption:
    """Where the model cannot repeat a caption, the parser tells its attributes."""
    texts = split_sentences(caption) if summary.writes_paragraphs else [caption]
    sentences = [Decomposition.flat(normalise(text)) for text in texts]
    if summary.capabilities.attributes:
        sentences = list(load_parser("chunker").parse(texts))
    parts = Decomposition.paragraph(sentences) if summary.writes_paragraphs else sentences[0]
    return ParsedCaption(parts, written=caption)
