"""`raycap score`: any system's results against any caption file, or against their images."""

import math
from collections.abc import Iterator

from raycap.commands.score_images import SIGLIP, find_images, mean_cosine
from raycap.config import AuditConfig, DataConfig
from raycap.data.samples import Entry, Problem, warn_problems
from raycap.data.shards import DamagedShard, read_shard
from raycap.data.shards.shard_set import ShardSet, as_problem
from raycap.data.sources import CaptionTable, open_captions
from raycap.errors import RaycapError
from raycap.metrics.coco_eval import JAVA_TOOLS, METRICS, compute_metrics
from raycap.metrics.results import Reference, ResultsOptions, match_references, read_results
from raycap.metrics.scorer import ONE_IMAGE_WARNING
from raycap.progress import say
from raycap.storage import Location


def score(
    results: str,
    references: str,
    metrics: list[str],
    time_limit: float | None,
    paragraphs: bool,
    data: DataConfig | None = None,
    options: ResultsOptions | None = None,
    siglip: bool = False,
    audit: AuditConfig | None = None,
) -> dict[str, float | None]:
    """Compute `metrics`, or all that can run. `data` says how to read the references."""
    named, data = _parse_metrics(metrics), data or DataConfig()
    if time_limit is not None and not math.isfinite(time_limit):
        raise RaycapError(f"--time-limit: {time_limit} is not a finite number of seconds.")
    captions = read_results(Location.of(results), options or ResultsOptions())
    images = find_images(captions, results, references, data) if siglip or SIGLIP in named else None
    scores: dict[str, float | None] = {}
    if set(named) != {SIGLIP}:
        try:
            # Only the matches are kept: the results may name few of a whole dataset's images.
            known = [Reference.of(x, paragraphs) for x in _entries(references, data)]
            groups = [x.texts for x in match_references(captions, known, results, references)]
            del known
        except RaycapError as error:
            if named or not images:
                raise
            say(f"Warning: scored without references. {error}")
        else:
            scores = _against_references(list(captions.values()), groups, named, time_limit)
    if images:
        scores[SIGLIP] = mean_cosine(images, audit or AuditConfig())
    return scores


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


def _parse_metrics(metrics: list[str]) -> list[str]:
    names = {name.lower(): [name] for name in (*METRICS, SIGLIP)}
    names |= {"bleu": list(METRICS[:4]), "rouge": ["ROUGE_L"], "siglip": [SIGLIP]}
    chosen = []
    for name in ",".join(metrics).replace(",", " ").split():
        if (key := name.lower().replace("-", "_")) not in names:
            choices = ", ".join([*METRICS, SIGLIP])
            raise RaycapError(f"--metrics: no metric '{name}'. Choose from {choices}.")
        chosen += names[key]
    return chosen


def _entries(references: str, config: DataConfig) -> Iterator[Entry]:
    source = open_captions(references, config)
    if isinstance(source, CaptionTable):
        warn_problems(source.problems, source.warnings)
        return (record.entry for record in source.records.values())
    return _shard_entries(source, config)


def _shard_entries(source: ShardSet, config: DataConfig) -> Iterator[Entry]:
    problems = []
    for shard in source.shards:
        try:
            items = [x if isinstance(x, Problem) else x.entry for x in read_shard(shard)]
        except DamagedShard as error:
            if not config.skip_damaged:
                raise
            items = [as_problem(error)]
        problems += [item for item in items if isinstance(item, Problem)]
        yield from (item for item in items if isinstance(item, Entry))
    warn_problems(problems, source.warnings)
