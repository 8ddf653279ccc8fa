"""The report's test images: choosing a few, finding their shards, and captioning them again.

They are encoded again, as the cache is read in blocks of 256 images, which can be 200 MB each.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from raycap.data.cache.files import CachedSample
from raycap.data.cache.index import DatasetIndex
from raycap.data.loader.pixels import contents_of
from raycap.data.samples import BadSample
from raycap.data.shards.shard import Shard
from raycap.data.shards.shard_set import ShardSet, read_manifest
from raycap.data.sources.source import open_source
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.runs.folder import RunFolder
from raycap.text.decompose import FULL_STOP, Decomposition
from raycap.text.parsers import load_parser
from raycap.web.attention.explainer import Explainer
from raycap.web.attention.overlay import picture
from raycap.web.report.page import IMAGE_SIDE
from raycap.web.report.summary import Example, RunSummary

_IN_A_GROUP = 8
_UNRANKED = "Test images"
_STUDIED = {"Best": 1, "Typical": 2, "Worst": 1, _UNRANKED: 4}

# By a shard's place in the index, then by an image's place in the test set.
_Found = dict[int, dict[int, CachedSample]]


@contextlib.contextmanager
def noting_gaps(facts: RunSummary, part: str) -> Iterator[None]:
    """One lost or damaged file costs the report only the part that needs it."""
    try:
        yield
    except (RaycapError, OSError) as error:
        facts.gaps.append(f"{part} could not be read in full. {error}")
    except KeyError as error:
        facts.gaps.append(f"{part} could not be read in full. A file lacks the field {error}.")


def fill_gallery(facts: RunSummary, run: RunFolder, shards: list[Shard] | None) -> None:
    groups = choose(facts.ciders, facts.index.size("test") if facts.index and facts.model else 0)
    examples = {place: Example("") for places in groups.values() for place in places}
    with noting_gaps(facts, "The test captions"):
        _add_scored(facts, run, examples)
    if facts.index and examples:
        with noting_gaps(facts, "The test images"):
            found = _add_references(facts.index, examples)
            contents = _read_images(found, _find_shards(facts, run, found, shards))
            studied = {p for group, places in groups.items() for p in places[: _STUDIED[group]]}
            _add_pictures(facts, run, examples, contents, studied)
    for example in examples.values():
        if example.caption and not example.parts:
            example.parts = _parsed(example.caption, facts)
    if any(example.name for example in examples.values()):
        facts.gallery = {group: [examples[p] for p in places] for group, places in groups.items()}


def choose(ciders: np.ndarray | None, images: int) -> dict[str, list[int]]:
    """Places in the test set, by group. No image is in two."""
    if ciders is None or len(ciders) < 3:
        count = min(images if ciders is None else len(ciders), _IN_A_GROUP)
        return {_UNRANKED: list(range(count))}
    order, size = np.argsort(-ciders, kind="stable").tolist(), min(len(ciders) // 3, _IN_A_GROUP)
    middle = (len(order) - size) // 2
    return {"Best": order[:size], "Typical": order[middle:][:size], "Worst": order[::-1][:size]}


def _add_scored(facts: RunSummary, run: RunFolder, examples: dict[int, Example]) -> None:
    if facts.ciders is None:
        return
    results = run.test_captions.read_json()
    if len(results) != len(facts.ciders):
        raise RaycapError(f"{run.test_captions}: has changed. Run `raycap evaluate` again.")
    for place, example in examples.items():
        example.name, example.caption = str(results[place]["image_id"]), results[place]["caption"]
        example.cider = float(facts.ciders[place])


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
    facts: RunSummary, run: RunFolder, found: _Found, given: list[Shard] | None
) -> list[Shard]:
    """The index has the shards' identities in order, and not their places."""
    assert facts.index
    files = facts.index.shards
    for shards in itertools.chain([given or []], _shard_sets(facts, run)):
        if len(shards) == len(files) and all(
            files[n].captions.name.startswith(shards[n].identity()) for n in found
        ):
            return shards
    raise RaycapError(
        f"The shards of {facts.data} are gone or have changed. "
        "Repeat the `raycap run` command on the same data, which keeps the model."
    )


def _shard_sets(facts: RunSummary, run: RunFolder) -> Iterator[list[Shard]]:
    # The cache comes first, since opening a folder of loose images means listing them all.
    for folder in (run.cache / "shards").children():
        with contextlib.suppress(RaycapError):
            yield read_manifest(folder).shards
    with contextlib.suppress(RaycapError):
        if isinstance(source := open_source(facts.data, facts.config.data), ShardSet):
            yield source.shards


def _read_images(found: _Found, shards: list[Shard]) -> dict[int, bytes]:
    contents: dict[int, bytes] = {}
    for number, rows in found.items():
        try:
            contents |= zip(rows, contents_of(shards[number], list(rows.values())), strict=True)
        except KeyError as error:
            raise RaycapError(f"{shards[number].location}: has lost the image {error}.") from error
    return contents


def _add_pictures(
    facts: RunSummary,
    run: RunFolder,
    examples: dict[int, Example],
    contents: dict[int, bytes],
    studied: set[int],
) -> None:
    for place, content in contents.items():
        try:
            examples[place].image = picture(content, IMAGE_SIDE)
        except BadSample as error:
            raise RaycapError(f"{examples[place].name}: {error}. Its shard has changed.") from error
    if not (facts.model and (settings := facts.scored_decoding)):
        return
    viewer = Explainer(ModelFolder(run.model), settings, facts.config.resources.gpu is not False)
    for place, content in contents.items():
        example, features = examples[place], viewer.encode(content)
        example.study = viewer.study(features) if place in studied else None
        parts = (example.study or viewer.caption(features)).parts
        # Another device rounds otherwise, and may find another caption than the one scored.
        if example.caption in (None, parts.text()):
            example.parts = parts


def _parsed(caption: str, facts: RunSummary) -> Decomposition | None:
    """Where the model cannot repeat a caption, the parser tells its attributes."""
    texts = caption.removesuffix(FULL_STOP).split(f"{FULL_STOP} ")
    sentences = [Decomposition(words, [[] for _ in words]) for words in map(str.split, texts)]
    if facts.has_attributes:
        sentences = list(load_parser("chunker").parse(texts))
    parts = Decomposition.paragraph(sentences) if facts.writes_paragraphs else sentences[0]
    return parts if parts.text() == caption else None
