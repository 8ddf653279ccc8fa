"""Report: gather what a run holds, and write `report.html` and the model card. Needs no Ray."""

from raycap.data.shards import Shard
from raycap.metrics.coco_eval import bootstrap_scores, confidence_interval
from raycap.models.folder import ModelFolder
from raycap.progress import say
from raycap.runs import RunFolder, read_counts
from raycap.stages.report.dials import add_dial_ranges
from raycap.stages.report.gallery import fill_gallery, noting_gaps
from raycap.storage import Location
from raycap.training import Checkpoints
from raycap.web.report.card import write_card
from raycap.web.report.page import report_page
from raycap.web.report.summary import ModelSummary, RunSummary
from raycap.web.report.templating import without_secrets


def write_report(run: RunFolder, shards: list[Shard] | None = None) -> Location:
    """Write the report, and the card if there is a model. Without `shards`, it looks for them."""
    summary = _gather(run)
    fill_gallery(summary, run, shards)
    with noting_gaps(summary, "The dials' ranges"):
        add_dial_ranges(summary, run)
    run.report.write_bytes(report_page(summary).encode())
    write_card(summary, run.model)
    for gap in summary.gaps:
        say(f"report: {without_secrets(gap)}")
    return run.report


def write_model_card(run: RunFolder) -> None:
    """The card alone, which reads no image. The model need not be tuned or scored."""
    write_card(_gather(run), run.model)


def _gather(run: RunFolder) -> RunSummary:
    data, config = run.read(run.record)["data"], run.trained_config()
    summary = RunSummary(run.place.name, data, config)
    readers = {
        "The model": _read_model,
        "The scores": _read_scores,
        "The data's counts": _read_data,
        "The curves": _read_curves,
        "The search": _read_search,
        "The stage times": _read_stages,
    }
    for part, read in readers.items():
        with noting_gaps(summary, part):
            read(summary, run)
    return summary


def _read_model(summary: RunSummary, run: RunFolder) -> None:
    model = ModelFolder(run.model)
    if not model.description.exists():
        summary.gaps.append("Training has not finished. Repeat the `raycap run` command to resume.")
        return
    loaded = model.load_model()
    # The data may have decided which dials it has.
    summary.config = summary.config.model_copy(update={"model": loaded.config})
    summary.model = ModelSummary(loaded.describe(), loaded.has_attention, model.decoding())


def _read_scores(summary: RunSummary, run: RunFolder) -> None:
    if not run.scores.exists():
        if summary.model:
            summary.gaps.append("The model has not been scored. `raycap evaluate RUN` does that.")
        return
    summary.scores = run.read(run.scores)
    if summary.scores_are_stale:
        summary.gaps.append(
            "The scores and captions here are of earlier decoding settings than the model now "
            "has. `raycap evaluate RUN` renews them."
        )
    counts = {name: rows for name, rows in read_counts(run)[1].items() if name.startswith("test.")}
    summary.ciders = counts["test.CIDEr"][:, 0]
    summary.intervals = {
        name: confidence_interval(values) for name, values in bootstrap_scores(counts).items()
    }


def _read_data(summary: RunSummary, run: RunFolder) -> None:
    summary.problems = run.problems.read_json() if run.problems.exists() else []
    summary.agreement = run.agreement.read_json() if run.agreement.exists() else None
    summary.index = run.load_index()
    if not summary.index:
        summary.gaps.append(
            f"The images, references and counts are missing: {run.cache} no longer holds this "
            "run's prepared data. Repeat the `raycap run` command, which keeps the model."
        )


def _read_curves(summary: RunSummary, run: RunFolder) -> None:
    for phase in summary.config.training.phases:
        if (state := Checkpoints(run.checkpoints / phase.name).load_state()).history:
            summary.phases[phase.name] = state


def _read_search(summary: RunSummary, run: RunFolder) -> None:
    summary.trials, summary.tuning = run.read(run.search_results), run.read(run.tune_results)


def _read_stages(summary: RunSummary, run: RunFolder) -> None:
    stages = run.read(run.stages).get("stages", {})
    # `prepare` starts its clock first, to load the encoder.
    summary.stages = dict(sorted(stages.items(), key=lambda stage: stage[0] != "ingest"))
