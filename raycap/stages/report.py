"""Report: gather what a run holds, and write `report.html` and the model card. Needs no Ray.

A lost or damaged file costs the report only the part that needs it. The gallery's images are
encoded again, as the cache is read in blocks of 256 images, which can be 200 MB each.
"""

import contextlib
from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from PIL import Image

from raycap.data.cache import CachedSample, DatasetIndex, first_images, with_readers
from raycap.data.loader import read_images
from raycap.data.readers import open_source
from raycap.data.samples import BadSample, Problem, is_rejection
from raycap.data.shards import Shard
from raycap.data.shards.shard_set import ShardSet
from raycap.errors import RaycapError
from raycap.metrics.coco_eval import bootstrap_scores, confidence_interval
from raycap.metrics.verdict import MIN_TEST_IMAGES
from raycap.models.devices import best_device
from raycap.models.folder import ModelFolder
from raycap.progress import duration, say
from raycap.runs import RunFolder, read_counts
from raycap.storage import Location
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.parsers import load_parser
from raycap.text.tokens import normalise, split_sentences
from raycap.training import Checkpoints
from raycap.web.attention import explain, fitted, picture, spotlight, text_spans
from raycap.web.dials import MeasuredDials, RangeSearch, load_dials, save_dials
from raycap.web.report import charts
from raycap.web.report.advice import next_steps
from raycap.web.report.pages import embedded, fill, without_secrets
from raycap.web.report.summary import Example, RunSummary, write_card

_IMAGE_SIDE, _TILE_SIDE = 384, 192
_IN_A_GROUP = 8
_UNRANKED = "Test images"
_EXPLAINED = {"Best": 1, "Typical": 2, "Worst": 1, _UNRANKED: 4}

_DIAL_IMAGES = 200  # With 64, a rate of loops of 5% can pass for 2%.
_DIAL_IMAGES_IF_PRETRAINED = 8  # On a CPU, such a model takes about a second for each caption.
_MOST_BLOCKS = 8  # A block is read whole, however few validation images it holds.

# By a shard's place in the index, then by an image's place in the test set.
_Rows = dict[int, dict[int, CachedSample]]


def write_report(run: RunFolder, shards: list[Shard] | None = None) -> Location:
    """Write the report, and the card if there is a model. Without `shards`, it looks for them."""
    summary = _gather(run)
    if summary.model:
        summary.model.to(_device(summary))
    _fill_gallery(summary, run, shards)
    with _noting_gaps(summary, "The dials' ranges"):
        _add_dial_ranges(summary, run)
    run.report.write_bytes(_page(summary).encode())
    write_card(summary, run.model)
    for gap in summary.gaps:
        say(f"report: {without_secrets(gap)}")
    return run.report


def write_model_card(run: RunFolder) -> None:
    """Write the card alone, which reads no image. The model need not be tuned or scored."""
    write_card(_gather(run), run.model)


def _device(summary: RunSummary) -> torch.device | str:
    return "cpu" if summary.config.resources.gpu is False else best_device()


def _page(summary: RunSummary) -> str:
    def tile(image: Image.Image, alpha: np.ndarray) -> Image.Image:
        return spotlight(fitted(image, _TILE_SIDE, _TILE_SIDE), alpha, summary.config.encoder)

    gallery = [(group, x) for group, examples in summary.gallery.items() for x in examples]
    aspects = [x.image.width / x.image.height for _, x in gallery if x.image]
    return fill(
        "report.html",
        run=summary,
        explained=[(group, example) for group, example in gallery if example.explanation],
        # The gallery's frames take the shape that most of its images have.
        aspect=round(float(np.clip(np.median(aspects or [1]), 0.8, 1.8)), 3),
        next_steps=next_steps(summary),
        charts=charts,
        text_spans=text_spans,
        tile=tile,
        embedded=embedded,
        duration=duration,
    )


def _gather(run: RunFolder) -> RunSummary:
    record = run.read(run.record)
    summary = RunSummary(run.place.name, record["data"], run.trained_config(), record.get("choice"))
    with _noting_gaps(summary, "The validation before training"):
        summary.start = run.read(run.start)
    with _noting_gaps(summary, "The model"):
        _read_model(summary, ModelFolder(run.model))
    with _noting_gaps(summary, "The scores"):
        _read_scores(summary, run)
    with _noting_gaps(summary, "The data's counts"):
        listed = run.problems.read_json() if run.problems.exists() else []
        summary.problems = [row for row in listed if is_rejection(Problem(**row))]
        summary.agreement = run.agreement.read_json() if run.agreement.exists() else None
        summary.index = run.load_index()
        if not summary.index:
            summary.gaps.append(
                f"The images, references and counts are missing: {run.cache} no longer holds this "
                "run's prepared data. Repeat the `raycap run` command, which keeps the model."
            )
    with _noting_gaps(summary, "The curves"):
        for phase in summary.config.training.phases:
            if (state := Checkpoints(run.checkpoints / phase.name).load_state()).history:
                summary.phases[phase.name] = state
    with _noting_gaps(summary, "The search"):
        summary.trials = run.read(run.search_results)
        summary.tuning = run.read(run.tune_results)
        summary.searched = list(run.searched_settings())
        summary.tuned = run.tuned_names(summary.scored_decoding or summary.config.decode)
    with _noting_gaps(summary, "The stage times"):
        stages = run.read(run.stages).get("stages", {})
        # `prepare` starts its clock first, to load the encoder.
        summary.stages = dict(sorted(stages.items(), key=lambda stage: stage[0] != "ingest"))
    return summary


@contextlib.contextmanager
def _noting_gaps(summary: RunSummary, part: str) -> Iterator[None]:
    try:
        yield
    except (RaycapError, OSError) as error:
        summary.gaps.append(f"{part} could not be read in full. {error}")
    except KeyError as error:
        summary.gaps.append(f"{part} could not be read in full. A file lacks the field {error}.")


def _read_model(summary: RunSummary, folder: ModelFolder) -> None:
    if not folder.description.exists():
        summary.gaps.append("Training has not finished. Repeat the `raycap run` command to resume.")
        return
    summary.decoding = folder.decoding()
    summary.model = folder.load_model()
    # The data may have decided which dials it has.
    summary.config = summary.config.model_copy(update={"model": summary.model.config})


def _read_scores(summary: RunSummary, run: RunFolder) -> None:
    if not run.scores.exists():
        return
    summary.scores = run.read(run.scores)
    if summary.scores_are_stale:
        summary.gaps.append(
            "The scores and captions here are of earlier decoding settings than the model now "
            "has. `raycap evaluate RUN` renews them."
        )
    counts = {name: rows for name, rows in read_counts(run)[1].items() if name.startswith("test.")}
    summary.ciders = counts["test.CIDEr"][:, 0]
    if len(summary.ciders) >= MIN_TEST_IMAGES:
        resampled = bootstrap_scores(counts)
        summary.intervals = {name: confidence_interval(x) for name, x in resampled.items()}


def _add_dial_ranges(summary: RunSummary, run: RunFolder) -> None:
    """Measure them on validation images, once for each model and its decoding settings."""
    if not (summary.model and summary.capabilities.dials):
        return
    folder = ModelFolder(run.model)
    with contextlib.suppress(RaycapError):  # A damaged file is written anew.
        summary.dials = load_dials(folder)
    if summary.dials or not summary.index:
        return
    most = _DIAL_IMAGES_IF_PRETRAINED if summary.capabilities.pretrained else _DIAL_IMAGES
    blocks = first_images(summary.index.blocks("val")[:_MOST_BLOCKS], most)
    if not blocks:
        return
    features = np.concatenate([block.read(x).features for block, x in with_readers(blocks)])
    search = RangeSearch(summary.capabilities, folder.decoding())
    for settings in search.trials():
        search.record(summary.model.generate_best(features, settings))
    summary.dials = MeasuredDials(images=len(features), ranges=search.ranges)
    save_dials(folder, summary.dials)


def _fill_gallery(summary: RunSummary, run: RunFolder, shards: list[Shard] | None) -> None:
    captionable = summary.index.size("test") if summary.index and summary.model else 0
    groups = choose_examples(summary.ciders, captionable)
    gallery = {
        group: [Example(place, rank < _EXPLAINED[group]) for rank, place in enumerate(places)]
        for group, places in groups.items()
    }
    examples = list(chain.from_iterable(gallery.values()))
    with _noting_gaps(summary, "The test captions"):
        _add_scored(summary, run, examples)
    if summary.index and examples:
        with _noting_gaps(summary, "The test images"):
            rows = _add_references(summary.index, examples)
            contents = _read_images(summary, rows, shards or find_shards(run))
            _add_pictures(summary, run, examples, contents)
    for example in examples:
        if example.caption and not example.parsed:
            example.parsed = _parsed(example.caption, summary)
    if any(example.name for example in examples):
        summary.gallery = gallery


def choose_examples(ciders: np.ndarray | None, images: int) -> dict[str, list[int]]:
    """Places in the test set, by group. No image is in two."""
    if ciders is None or len(ciders) < 3:
        count = min(images if ciders is None else len(ciders), _IN_A_GROUP)
        return {_UNRANKED: list(range(count))}
    order = np.argsort(-ciders, kind="stable").tolist()
    size = min(len(ciders) // 3, _IN_A_GROUP)
    middle = (len(order) - size) // 2
    return {"Best": order[:size], "Typical": order[middle:][:size], "Worst": order[::-1][:size]}


def _add_scored(summary: RunSummary, run: RunFolder, examples: list[Example]) -> None:
    if summary.ciders is None:
        return
    results = run.test_captions.read_json()
    if len(results) != len(summary.ciders):
        raise RaycapError(f"{run.test_captions}: has changed. Run `raycap evaluate` again.")
    for example in examples:
        example.name = str(results[example.place]["image_id"])
        example.caption = results[example.place]["caption"]
        example.cider = float(summary.ciders[example.place])
    before = run.captions_before.read_json() if summary.differs_from_before else []
    if len(before) == len(results):
        for example in examples:
            example.before = before[example.place]["caption"]


def _add_references(index: DatasetIndex, examples: list[Example]) -> _Rows:
    """Evaluation wrote its results in the order of the test blocks."""
    found: _Rows = {}
    end = 0
    for block in index.blocks("test"):
        start, end = end, end + block.count
        if within := [example for example in examples if start <= example.place < end]:
            rows = block.read_parsed()
            for example in within:
                row = rows[example.place - start]
                example.name, example.references = row.entry.file_name, row.entry.captions
                found.setdefault(index.shards.index(block.files), {})[example.place] = row
    return found


def find_shards(run: RunFolder) -> list[Shard]:
    """The shards that the run was prepared from, or none if they are gone or have changed."""
    # The cache comes first, since opening a folder of loose images means listing them all.
    if shards := run.intact_shards():
        return shards
    with contextlib.suppress(RaycapError):
        source = open_source(run.read(run.record)["data"], run.load_config().data)
        if isinstance(source, ShardSet) and (index := run.first_index()):
            names = [f"{shard.identity()}.parquet" for shard in source.shards]
            if names == [files.captions.name for files in index.shards]:
                return source.shards
    return []


def _read_images(summary: RunSummary, found: _Rows, shards: list[Shard]) -> dict[int, bytes]:
    assert summary.index
    contents: dict[int, bytes] = {}
    for number, rows in found.items():
        indexed = summary.index.shards[number].captions.name
        if number >= len(shards) or not indexed.startswith(shards[number].identity()):
            raise RaycapError(
                f"The shards of {summary.data} are gone or have changed. "
                "Repeat the `raycap run` command on the same data, which keeps the model."
            )
        try:
            contents |= zip(rows, read_images(shards[number], list(rows.values())), strict=True)
        except KeyError as error:
            raise RaycapError(f"{shards[number].location}: has lost the image {error}.") from error
    return contents


def _add_pictures(
    summary: RunSummary, run: RunFolder, examples: list[Example], contents: dict[int, bytes]
) -> None:
    examples = [example for example in examples if example.place in contents]
    for example in examples:
        try:
            example.image = picture(contents[example.place], _IMAGE_SIDE)
        except BadSample as error:
            raise RaycapError(f"{example.name}: {error}. Its shard has changed.") from error
    model, settings = summary.model, summary.scored_decoding
    if not (model and settings):
        return
    encoder = ModelFolder(run.model).load_encoder().to_inference(_device(summary))
    for example in examples:
        if summary.capabilities.pretrained and example.caption and not example.is_explained:
            continue  # It would take seconds, to tell what the parser can.
        features = encoder.encode([encoder.transform(contents[example.place])])
        if example.is_explained:
            example.explanation = explain(model, features, settings)
            caption = example.explanation.caption
        else:
            [caption] = model.generate_best(features, settings)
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
