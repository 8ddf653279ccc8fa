"""`raycap caption-shards`: captioning on Ray Data, with one file of results for each shard."""

from functools import partial
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from raycap.cli.caption import weights_identity
from raycap.cli.options import Address, Model, Out
from raycap.config import ResourceConfig
from raycap.config.decoding import Setting
from raycap.data.samples import Problem
from raycap.data.shards import Shard, find_shards
from raycap.data.shards.drafts import is_unedited, read_rows
from raycap.delivery.output import say_replaced
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.progress import Progress, say
from raycap.runtime import ActorStep, Cluster, pools, refuse_job_folder
from raycap.storage import Location, fingerprint, thread_map

# Readers of Parquet folders pass over names that start with an underscore.
_RECORD, _LOG, _MODEL = "_captions.json", "_ray.log", "_model"


def caption_shards(
    model: Model,
    shards: Annotated[str, Argument(help="A folder, a glob, or a pattern like {000..127}.tar.")],
    out: Out,
    kind: Annotated[
        Literal["parquet", "jsonl"], Option("--format", help="Format of the output files.")
    ] = "parquet",
    workers: Annotated[int | None, Option(min=1, help="Default: one per GPU, or per CPU.")] = None,
    gpu: Annotated[bool | None, Option(help="Default: use GPUs if there are any.")] = None,
    address: Address = None,
    **overrides: Setting,
) -> None:
    """Caption WebDataset shards in bulk, on Ray Data.

    Writes one file per shard. Repeat the command to resume. The decoding options are those of
    `raycap caption`, and default to the values tuned for the model.
    """
    from raycap.batch_captioner import ShardCaptioner
    from raycap.models.vision.encoder import worker_memory
    from raycap.runs.loading import find_model, is_downloaded

    place = Location.of(out)
    folder = find_model(model)
    refuse_job_folder(place)
    if not (found := find_shards(shards)):
        raise RaycapError(f"{shards}: holds no shards. For loose images, use `raycap caption`.")
    settings = folder.decoding().updated(**overrides)
    if settings.prompt is not None or settings.constraints:  # Or every image would fail on them.
        folder.load_model().check_settings(settings)
    key = fingerprint(weights_identity(folder), settings.for_key(), kind)
    record = _claim(place, key, settings.for_key())

    files = thread_map(partial(_file_for, place, kind), found.shards)
    listed = fingerprint([file.name for file in files])
    if record.get("parts") != listed or not set(files) <= set(place.children()):
        _remove_outdated(place, files)
        with Cluster(address, place / _LOG, ResourceConfig(encoders=workers, gpu=gpu)) as cluster:
            cluster.worker_memory = worker_memory(folder.encoder)
            capacity = cluster.start()
            pool = pools.with_image_decoders(capacity.pool(workers, len(files), gpu), capacity)
            if not cluster.one_node and is_downloaded(model):
                folder = folder.copy_to(place / _MODEL)
            cluster.require_shared(folder.weights, found.shards[0].location)
            say(f"caption: {len(files):,} shards on {pool}")
            actor = partial(ShardCaptioner, folder.place.uri, settings, pool)
            step = ActorStep(actor, pool, pools.shards_at_once(pool, len(files)))
            parts = list(zip(found.shards, files, strict=True))
            record |= {"parts": listed, "counts": _caption(parts, step, cluster)}
        write_stored(place / _RECORD, record)

    counts = record["counts"]
    if counts["failed"]:
        say(f"Warning: {counts['failed']:,} images got no caption. Their rows give the `error`.")
    print(f"{counts['captioned']:,} captions in {out}")
    raise typer.Exit(int(not counts["captioned"]))


def _claim(place: Location, key: str, decoding: dict[str, Any]) -> dict[str, Any]:
    """The record of an output folder that is new, or was begun with this model and settings."""
    if not (place / _RECORD).is_file():
        if place.is_file() or place.children():
            raise RaycapError(f"{place}: is not empty. Choose another --out.")
        write_stored(place / _RECORD, {"key": key, "decoding": decoding})
    record = read_stored(place / _RECORD)
    if record["key"] != key:
        raise RaycapError(
            f"{place}: holds captions by another model, or with other settings. "
            "Choose another --out."
        )
    return record


def _file_for(place: Location, kind: str, shard: Shard) -> Location:
    """Named after the shard's location and then its content, so that a change is noticed."""
    stem = shard.location.name.partition(".")[0].lstrip("_")[:80]
    return place / f"{stem}-{fingerprint(shard.location.uri)[:8]}-{shard.identity()[:8]}.{kind}"


def _remove_outdated(place: Location, files: list[Location]) -> None:
    """Remove the files of shards whose content has changed since."""
    by_location = {file.name.rpartition("-")[0]: file for file in files}
    others = 0
    for file in place.children():
        if file.name.startswith(("_", ".")):
            continue
        current = by_location.get(file.name.rpartition("-")[0])
        if current is None:
            others += 1
        elif current != file:
            _keep_corrections(file)
            file.remove()
    if others:
        say(f"Warning: {place} also holds {others:,} files of other shards, which stay.")


def _keep_corrections(file: Location) -> None:
    rows = [row for row in read_rows(file) if row["caption"] and not is_unedited(row)]
    if rows:
        kept = file.parent / f"_replaced-{file.name.rpartition('.')[0]}.log"
        kept.write_bytes("".join(f"{row['key']}\t{row['caption']}\n" for row in rows).encode())
        say_replaced(len(rows), kept)


def _caption(
    parts: list[tuple[Shard, Location]], step: ActorStep, cluster: Cluster
) -> dict[str, int]:
    counts = {"captioned": 0, "failed": 0}
    damaged = []
    with Progress("caption", len(parts), "shards") as progress:
        for result in cluster.actors("caption", parts, step):
            if isinstance(result, Problem):
                damaged.append(f"  {result.where}: {result.cause}")
            else:
                counts = {name: count + result[name] for name, count in counts.items()}
            progress.advance()
    if damaged:
        head = f"{len(damaged):,} of {len(parts):,} shards are damaged, and the others are done."
        hint = "Copy these again and repeat the command, which does only them:"
        raise RaycapError("\n".join([f"{head} {hint}", *sorted(damaged)]))
    return counts
