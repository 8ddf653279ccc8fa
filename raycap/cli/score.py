"""`raycap score`: any system's results against any caption file, or against their images."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from raycap.cli.options import DataOptions, Json, SkipDamaged
from raycap.cli.output import print_json, print_scores
from raycap.config import AuditConfig, DataConfig
from raycap.data.cleaning import clean_text
from raycap.data.listing import list_files
from raycap.data.readers import open_captions, open_source
from raycap.data.readers.image_files import ImageFiles
from raycap.data.readers.rows import TableOptions
from raycap.data.readers.streaming import stream_samples, whole_shards
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import ReadStats
from raycap.data.samples import Entry, Problem, Record, Sample, warn_problems
from raycap.data.shards import ShardSet
from raycap.errors import RaycapError
from raycap.metrics.coco_eval import JAVA_TOOLS, METRICS, compute_metrics
from raycap.metrics.results import Reference, match_references, read_results
from raycap.metrics.scorer import ONE_IMAGE_WARNING
from raycap.progress import Progress, say
from raycap.storage import Location

_SIGLIP = "SigLIP_cosine"
# Where the images are, and the caption to score for each, by the key that `stream_samples` gives.
_CaptionedImages = tuple[ShardSet | list[Record], dict[str, str]]


def score(
    results: Annotated[str, Argument(help="A caption for each image, in JSON, CSV or Parquet.")],
    references: Annotated[str, Argument(help="A caption file, a dataset folder or shards.")],
    options: DataOptions,
    metrics: Annotated[
        list[str] | None, Option(help="Comma-separated. Default: all but SigLIP.", metavar="NAMES")
    ] = None,
    time_limit: Annotated[
        float | None, Option(min=0.1, help="Timeout for each Java scorer.", metavar="SECONDS")
    ] = None,
    paragraphs: Annotated[
        bool, Option("--paragraphs", help="Score against the references' paragraphs.")
    ] = False,
    results_image_column: Annotated[
        str | None, Option(help="The results' column that names the image.", metavar="NAME")
    ] = None,
    results_caption_column: Annotated[
        str | None, Option(help="The results' column of the model's captions.", metavar="NAME")
    ] = None,
    results_encoding: Annotated[
        str | None, Option(help="The results' text encoding, such as gbk.", metavar="NAME")
    ] = None,
    siglip: Annotated[
        bool, Option("--siglip", help="Add SigLIP_cosine, which needs images and no references.")
    ] = False,
    skip_damaged: SkipDamaged = False,
    as_json: Json = False,
) -> None:
    """Score any model's captions against references.

    The metrics are Bleu_1 to Bleu_4, METEOR, ROUGE_L, CIDEr and SPICE. METEOR and SPICE need Java,
    and SPICE also `raycap fetch spice`. They get 600 seconds, plus 1 per caption and reference.

    SigLIP_cosine is how well the captions fit their images. Its model is a download of 1.5 GB, so
    it is computed only with --siglip or when --metrics names it. Then REFERENCES may also be a
    folder or shards of images alone.

    The references are read as by `raycap inspect`, with the same flags. Those that begin with
    --results are for the results, whose columns and encoding are otherwise detected.
    """
    config = options.config(skip_damaged=skip_damaged)
    named = _parse_metrics(metrics or [])
    if time_limit is not None and not math.isfinite(time_limit):
        raise RaycapError(f"--time-limit: {time_limit} is not a finite number of seconds.")
    columns = (results_caption_column,) if results_caption_column else ()
    stated = TableOptions(results_image_column, columns, encoding=results_encoding)
    captions = read_results(Location.of(results), stated)
    if config.data.clean:
        captions = _cleaned(captions)
    images = None
    if siglip or _SIGLIP in named:
        images = _find_images(captions, results, references, config.data)
    scores: dict[str, float | None] = {}
    if set(named) != {_SIGLIP}:
        try:
            # Only the matches are kept: the results may name few of a whole dataset's images.
            known = [Reference.of(x, paragraphs) for x in _entries(references, config.data)]
            groups = [x.texts for x in match_references(captions, known, results, references)]
            del known
        except RaycapError as error:
            if named or not images:
                raise
            say(f"Warning: scored without references. {error}")
        else:
            scores = _against_references(list(captions.values()), groups, named, time_limit)
    if images:
        scores[_SIGLIP] = _mean_cosine(*images, config.audit)
    if as_json:
        print_json(scores, indent=1)
    else:
        print_scores(scores)


def _parse_metrics(metrics: list[str]) -> list[str]:
    names = {name.lower(): [name] for name in (*METRICS, _SIGLIP)}
    names |= {"bleu": list(METRICS[:4]), "rouge": ["ROUGE_L"], "siglip": [_SIGLIP]}
    chosen = []
    for name in ",".join(metrics).replace(",", " ").split():
        key = name.lower().replace("-", "_")
        if key not in names:
            choices = ", ".join([*METRICS, _SIGLIP])
            raise RaycapError(f"--metrics: no metric '{name}'. Choose from {choices}.")
        chosen += names[key]
    return chosen


def _cleaned(captions: dict[str, str]) -> dict[str, str]:
    """As the references are, so that a model's </s> is scored as no word."""
    cleaned = {image: clean_text(text) for image, text in captions.items()}
    if changed := sum(text != captions[image] for image, text in cleaned.items()):
        say(f"score: removed special tokens, markup or mojibake from {changed:,} results")
    return cleaned


def _entries(references: str, config: DataConfig) -> Iterator[Entry]:
    source = open_captions(references, config)
    if isinstance(source, CaptionTable):
        _check_rows(source, config)
        warn_problems(source.problems, source.warnings)
        yield from (record.entry for record in source.records.values())
        return
    source = whole_shards(source, config.skip_damaged)
    problems = list(source.problems)
    for item in stream_samples(source):
        if isinstance(item, Problem):
            problems.append(item)
        else:
            yield item.entry
    warn_problems(problems, source.warnings)


def _check_rows(table: CaptionTable, config: DataConfig) -> None:
    """A rejected row leaves its image fewer references. One that has none cannot be matched."""
    has_rows = not table.file.is_dir() or any(record.origin for record in table.records.values())
    if has_rows:
        used, rejected = table.read_stats().used, table.rejected - table.rowless
        stats = ReadStats("captions", used + rejected, used, rejected)
        stats.check_limit(table.file, table.problems, config.max_rejected)


def _against_references(
    candidates: list[str], groups: list[list[str]], named: list[str], time_limit: float | None
) -> dict[str, float | None]:
    wanted = named or list(METRICS)
    if len(candidates) == 1 and "CIDEr" in wanted:
        say(f"Warning: {ONE_IMAGE_WARNING}")
    tools = [tool for tool in JAVA_TOOLS if tool in ("PTB", *wanted)]
    scored = compute_metrics(candidates, groups, tools, time_limit, without_a=False)
    for tool, cause in scored.missing.items():
        if named and tool in wanted:
            raise RaycapError(f"{cause} Or leave {tool} out of --metrics.")
        say(f"Warning: scored without {tool}. {cause}")
    say(f"score: {len(candidates):,} images, on {scored.tokenizer} tokens")
    return {name: value for name, value in scored.section("test").items() if name in wanted}


def _find_images(
    captions: dict[str, str], results: str, data: str, config: DataConfig
) -> _CaptionedImages:
    """`captions` are by whatever names the file `results` gives its images."""
    try:
        source = open_source(data, config)
        if isinstance(source, ShardSet):
            return _matched(whole_shards(source, config.skip_damaged), captions, results, data)
        return _matched(list(source.records.values()), captions, results, data)
    except RaycapError:  # It is no dataset, or only some of its images have captions.
        files = ImageFiles(list_files(Location.of(data), gaps=True), config)
        if not (files.listing and files.loose):
            raise
    names = {file.relative_to(files.listing.root): file for file in files.loose}
    records = [Record(Entry(name, name, []), name, file) for name, file in names.items()]
    return _matched(records, captions, results, data)


def _matched(
    source: ShardSet | list[Record], captions: dict[str, str], results: str, data: str
) -> _CaptionedImages:
    if isinstance(source, ShardSet):
        items = stream_samples(source, need_captions=False)
        entries = {item.key: item.entry for item in items if isinstance(item, Sample)}
    else:
        entries = {record.entry.file_name: record.entry for record in source}
    # A match comes back as its Reference, whose one text is here the image's key.
    known = [Reference.of(entry)._replace(texts=[key]) for key, entry in entries.items()]
    keys = [found.texts[0] for found in match_references(captions, known, results, data, "file")]
    return source, dict(zip(keys, captions.values(), strict=True))


def _mean_cosine(
    source: ShardSet | list[Record], captions: dict[str, str], config: AuditConfig
) -> float:
    """An empty caption scores 0, as it does against references."""
    from raycap.models.devices import best_device
    from raycap.models.vision.siglip import SiglipScorer, download_siglip

    scorer = SiglipScorer(download_siglip(config.model), best_device())
    said = {key: text for key, text in captions.items() if text.strip()}
    total = 0.0
    samples = (
        replace(x, entry=replace(x.entry, captions=[captions[x.key]]))
        if isinstance(x, Sample)
        else x
        for x in stream_samples(source, said, need_captions=False)
    )
    with Progress("score", len(said), "images") as progress:
        for item in scorer.score(samples, lambda entry: entry.captions):
            if isinstance(item, Problem):
                raise RaycapError(f"{item.where}: {item.cause}. Take it out of the results.")
            total += sum(item[1])
            progress.advance()
    return total / len(captions)
