"""Report: gather what a run holds, and write `report.html` and the model card. Needs no Ray."""

from raycap.data.cache.index import DatasetIndex
from raycap.data.shards.shard import Shard
from raycap.metrics.bootstrap import interval, resampled
from raycap.models.folder import ModelFolder
from raycap.progress import say
from raycap.runs import folder as run_folder
from raycap.runs import profiler as usage
from raycap.runs.folder import RunFolder
from raycap.runs.scores import read_counts, read_scores
from raycap.stages.report.gallery import fill_gallery, noting_gaps
from raycap.stages.tune import stage as tune
from raycap.storage import Location
from raycap.training.checkpoints import Checkpoints
from raycap.web.report.card import write_card
from raycap.web.report.page import report_page
from raycap.web.report.summary import ModelSummary, RunSummary
from raycap.web.report.templating import without_secrets


def write_report(run: RunFolder, shards: list[Shard] | None = None) -> Location:
    """Write the report, and the card if there is a model. Without `shards`, it looks for them."""
    facts = _gather(run)
    fill_gallery(facts, run, shards)
    run.report.write_bytes(report_page(facts).encode())
    _write_card(facts, run)
    for gap in facts.gaps:
        say(f"report: {without_secrets(gap)}")
    return run.report


def write_model_card(run: RunFolder) -> None:
    """The card alone, which reads no image. The model need not be tuned or scored."""
    _write_card(_gather(run), run)


def _write_card(facts: RunSummary, run: RunFolder) -> None:
    if facts.model:
        write_card(facts, run.model / "README.md")


def _gather(run: RunFolder) -> RunSummary:
    data = run.record.read_versioned(run_folder.FORMAT_VERSION)["data"]
    facts = RunSummary(run.place.name, data, run.trained_config())
    readers = {
        "The model": _read_model,
        "The scores": _read_scores,
        "The data's counts": _read_data,
        "The curves": _read_curves,
        "The search": _read_search,
        "The stage times": _read_stages,
    }
    for part, read in readers.items():
        with noting_gaps(facts, part):
            read(facts, run)
    return facts


def _read_model(facts: RunSummary, run: RunFolder) -> None:
    model = ModelFolder(run.model)
    if not model.description.exists():
        facts.gaps.append("Training has not finished. Repeat the `raycap run` command to resume.")
        return
    decoder = model.decoder()
    facts.model = ModelSummary(
        weights=sum(tensor.numel() for tensor in decoder.parameters()),
        vocabularies={part: len(known.words) for part, known in decoder.vocabularies.items()},
        locations=decoder.shape[0],
        post_word=decoder.post_word,
        decoding=model.decoding(),
    )


def _read_scores(facts: RunSummary, run: RunFolder) -> None:
    if not run.scores.exists():
        if facts.model:
            facts.gaps.append("The model has not been scored. `raycap evaluate RUN` does that.")
        return
    facts.scores = read_scores(run)
    if facts.scores_are_stale:
        facts.gaps.append(
            "The scores and captions here are of earlier decoding settings than the model now "
            "has. `raycap evaluate RUN` renews them."
        )
    counts = {name: rows for name, rows in read_counts(run)[1].items() if name.startswith("test.")}
    facts.ciders = counts["test.CIDEr"][:, 0]
    facts.intervals = {name: interval(values) for name, values in resampled(counts).items()}


def _read_data(facts: RunSummary, run: RunFolder) -> None:
    facts.problems = run.problems.read_json() if run.problems.exists() else []
    facts.agreement = run.agreement.read_json() if run.agreement.exists() else None
    if DatasetIndex.place(run.cache, run.final_dataset_key()).exists():
        facts.index = DatasetIndex.load(run.cache, run.final_dataset_key())
    else:
        facts.gaps.append(
            f"The images, references and counts are missing: {run.cache} no longer holds this "
            "run's prepared data. Repeat the `raycap run` command, which keeps the model."
        )


def _read_curves(facts: RunSummary, run: RunFolder) -> None:
    for phase in facts.config.phases:
        position = Checkpoints(run.checkpoints / phase.name).position()
        if position.history:
            facts.phases[phase.name] = position


def _read_search(facts: RunSummary, run: RunFolder) -> None:
    if run.search_results.exists():
        facts.trials = run.search_results.read_versioned(run_folder.FORMAT_VERSION)
    if (results := run.tune / "results.json").exists():
        facts.search = results.read_versioned(tune.FORMAT_VERSION)


def _read_stages(facts: RunSummary, run: RunFolder) -> None:
    if run.stages.exists():
        stages = run.stages.read_versioned(usage.FORMAT_VERSION)["stages"]
        # `prepare` starts its clock first, to load the encoder.
        facts.stages = dict(sorted(stages.items(), key=lambda stage: stage[0] != "ingest"))
