"""`--dry-run`: check the data and settings, and say what a run would do. Nothing is written."""

from typing import Any

from raycap.config import Config
from raycap.data.formats.table import CaptionTable
from raycap.data.samples import BadSample
from raycap.data.shardset import check_size
from raycap.data.sources import open_source
from raycap.data.splits import assign_splits
from raycap.stages.pipeline import starting_model
from raycap.stages.run_folder import RunFolder
from raycap.text.parsers import parser_identity


def describe_run(data: str, config: Config, run: RunFolder, overwrite: bool) -> dict[str, Any]:
    source = open_source(data, config.data)
    parser_identity(config.text.parser, config.text.parser_model)
    starting_model(config, run)
    if not overwrite:
        run.refuse_other_settings(config)
    if isinstance(source, CaptionTable):
        entries = [record.entry for record in source.records.values()]
        try:
            assign_splits(entries, config.data)
        except BadSample as error:
            source.warnings.append(f"An image {error}.")
        found = f"{source.format}, {len(source.records):,} images, to be written as shards"
    else:
        for shard in source.shards:
            check_size(shard)
        found = f"{len(source.shards):,} shards, read in place"
    action = "start" if not run.record.exists() else "replace" if overwrite else "resume"
    return {
        "run": str(run.place),
        "action": action,
        "data": found,
        "problems": len(source.problems),
        "warnings": source.warnings,
        "config": config.model_dump(),
    }
