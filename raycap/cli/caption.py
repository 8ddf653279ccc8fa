"""`raycap caption`: find the images that the arguments name, caption them, and deliver."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from raycap.cli.options import CopyTo, Json, Model, Overwrite, Sidecar
from raycap.cli.output import plain, print_json
from raycap.config.decoding import DecodeConfig, Setting
from raycap.data.authors import Stamp
from raycap.data.batching import take_batch
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing, list_files, read_at_most
from raycap.data.samples import BadSample, Problem, Sample
from raycap.data.shards import DamagedShard, Shard, find_shards, read_shard
from raycap.data.shards.shard_set import as_problem
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.delivery import Delivery, DeliveryOptions, Outcome, Output, SourceImage, Sources
from raycap.delivery.output import common_folder, real_name
from raycap.errors import NoCaption, RaycapError
from raycap.progress import Progress, warn_of_ignored
from raycap.storage import Location, fingerprint
from raycap.storage.remote import TransientError

if TYPE_CHECKING:
    from raycap.captioner import CaptionEngine, CaptionJob
    from raycap.models.folder import ModelFolder


_Source = Shard | SourceImage
# A pretrained model can take seconds an image, and its first captions should come soon.
_FIRST_BATCHES = (1, 3, 12)


@dataclass(frozen=True)
class _Image:
    source: SourceImage  # With its content.
    where: str  # Its name in an error message.
    outputs: list[Output]  # The outputs that lack its caption.


class _ShardNames:
    """Shards may reuse a name at any point. An image that does is named by its shard and key."""

    def __init__(self, shards: list[Shard]) -> None:
        self._top = common_folder(shard.location.parent for shard in shards)
        self._taken: set[str] = set()

    def source(self, shard: Shard, sample: Sample) -> SourceImage:
        name, image_id = sample.entry.file_name, sample.entry.image_id
        if name in self._taken:
            ending = PurePosixPath(name).suffix
            name = image_id = f"{shard.location.relative_to(self._top)}/{sample.key}{ending}"
        self._taken.add(name)
        return SourceImage(name, image_id, name, content=sample.image)


def caption(
    model: Model,
    images: Annotated[list[str], Argument(help="Image files, folders of images, or shards.")],
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Seed for --top-p.")] = None,
    n_best: Annotated[
        int | None,
        Option(min=1, max=100, help="Print up to this many captions, with their scores."),
    ] = None,
    others: Annotated[
        list[str] | None,
        Option("--with", help="Ensemble with this model. Repeatable.", metavar="MODEL"),
    ] = None,
    as_json: Json = False,
    out: Annotated[
        str | None,
        Option(
            help="Also write a table (.csv, .jsonl, .parquet), which resumes; or under any other "
            "name, COCO results.",
            metavar="FILE",
        ),
    ] = None,
    sidecar: Sidecar = None,
    copy_to: CopyTo = None,
    overwrite: Overwrite = False,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, help="Deliver no caption below this confidence.")
    ] = None,
    attention: Annotated[
        str | None, Option(help="Also draw attention maps into this folder.", metavar="DIR")
    ] = None,
    **overrides: Setting,
) -> None:
    """Caption images with a trained or a pretrained model.

    Prints one line per image: its name, a tab and the caption. A caption has a skeleton ("dog runs
    on grass") and attributes ("a brown", "the green"), each with its own gamma. Decoding options
    default to the values tuned for the model. Flat and vlm models write a caption in one pass,
    with --skeleton-beam.
    """
    with Delivery(DeliveryOptions(out, sidecar, copy_to, overwrite, min_confidence)) as delivery:
        sources = _find_sources(images, delivery)

        import torch

        from raycap.captioner import load_engine
        from raycap.web.attention import explain, save_sheet

        engine = load_engine([model, *(others or [])])
        settings = engine.settings(**overrides)
        _warn_of_unread(overrides, engine)
        if attention and (settings.top_p or others or (n_best or 1) > 1):
            raise RaycapError(
                "--attention draws one model's best caption. "
                "Leave out --with, --n-best and --top-p."
            )
        if attention and Location.of(attention).is_file():
            raise RaycapError(f"--attention {attention}: is a file. Name a folder.")
        if seed is not None:
            torch.manual_seed(seed)

        maker = _maker([model, *(others or [])], settings, seed)
        for result in _caption_sources(engine, settings, n_best or 1, sources, delivery, maker):
            if isinstance(result, Problem):
                delivery.report.fail(result.where, result.cause)
            else:
                image, job = result
                name, content = image.source.name, image.source.read_bytes()
                line = {"image": name} | job.best()
                stamp = Stamp.of(line["caption"], line["keywords"], image.source.picture, maker)
                line["stamp"] = str(stamp)
                if n_best:
                    line["n_best"] = [asdict(one) for one in job.captions]
                if attention:
                    shown = explain(engine.model, job.features[0][None], settings)
                    encoder = engine.encoders[0].config
                    sheet = save_sheet(Location.of(attention), name, content, shown, encoder)
                    line["attention"] = str(sheet)
                delivery.write(image.outputs, image.source, line)
                _print_line(line, as_json)
    raise typer.Exit(int(bool(delivery.names(Outcome.FAILED))))


def _maker(models: list[str], settings: DecodeConfig, seed: int | None) -> str:
    """A digest of all that decides a caption, besides its image."""
    from raycap.runs.loading import find_model

    weights = [weights_identity(find_model(model)) for model in models]
    return fingerprint(weights, settings.for_key(), seed if settings.top_p else None)[:8]


def weights_identity(folder: "ModelFolder") -> tuple[str, str]:
    from raycap.models.vision.encoder import DESCRIPTION

    return folder.checksum(), (folder.encoder / DESCRIPTION).read_json()["identity"]


def _warn_of_unread(overrides: dict[str, Setting], engine: "CaptionEngine") -> None:
    unread = overrides.keys() - engine.model.config.capabilities.settings - {"plain"}
    given = [name for name, value in overrides.items() if value is not None]
    warn_of_ignored(dict.fromkeys(unread, "this model has no such decoding setting"), given)


def _print_line(line: dict[str, Any], as_json: bool) -> None:
    name = plain(line["image"])
    if as_json:
        print_json(line)
    elif "n_best" in line:
        for one in line["n_best"]:
            print(f"{name}\t{plain(one['caption'])}\t{one['score']:.3f}", flush=True)
    else:
        print(f"{name}\t{plain(line['caption'])}", flush=True)


def _caption_sources(
    engine: "CaptionEngine",
    settings: DecodeConfig,
    count: int,
    sources: list[_Source],
    delivery: Delivery,
    maker: str,
) -> "Iterator[tuple[_Image, CaptionJob] | Problem]":
    """Each image that lacks a caption, with its job. The outputs are saved after each batch."""
    from raycap.captioner import BATCH_SIZE

    # Files are asked about at once, so that the time left counts only the work that remains.
    planned: list[tuple[_Source, list[Output]]] = []
    for source in sources:
        outputs = [] if isinstance(source, Shard) else delivery.wanting(source, maker)
        if isinstance(source, Shard) or outputs or not delivery.outputs:
            planned.append((source, outputs))
    counts = [source.samples if isinstance(source, Shard) else 1 for source, _ in planned]
    total = None if None in counts else sum(filter(None, counts))

    names = _ShardNames([source for source in sources if isinstance(source, Shard)])
    stream = (
        x for source, outputs in planned for x in _read(source, outputs, delivery, names, maker)
    )
    first_sizes = _FIRST_BATCHES if engine.model.config.capabilities.pretrained else ()
    sizes = itertools.chain(first_sizes, itertools.repeat(BATCH_SIZE))
    with Progress("caption", total, "images", bar=False) as progress:
        while batch := take_batch(stream, next(sizes), _size_in_bytes):
            yield from (item for item in batch if isinstance(item, Problem))
            images = [item for item in batch if isinstance(item, _Image)]
            jobs = engine.caption_all([x.source.read_bytes() for x in images], settings, count)
            for image, job in zip(images, jobs, strict=True):
                if isinstance(job.error, BadSample | NoCaption):
                    yield Problem(image.where, str(job.error).rstrip("."))
                else:
                    yield image, job
            delivery.checkpoint()
            progress.advance(len(batch))


def _size_in_bytes(item: _Image | Problem) -> int:
    return len(item.source.read_bytes()) if isinstance(item, _Image) else 0


def _find_sources(arguments: list[str], delivery: Delivery) -> list[_Source]:
    """The image files and shards that the arguments name, checked against the outputs."""
    listings = [list_files(Location.of(argument)) for argument in arguments]
    top = common_folder(listing.root for listing in listings)
    sources: list[_Source] = []
    folders = []
    for argument, listing in zip(arguments, listings, strict=True):
        sources += _sources_in(argument, listing, top)
        if listing.files != [Location.of(argument)]:
            folders.append(listing.root)
    sources = _with_unique_ids(sources)
    if delivery.resumes:
        sources = _without_repeats(sources)
    files = [source for source in sources if isinstance(source, SourceImage)]
    shards = [source.location for source in sources if isinstance(source, Shard)]
    delivery.check(Sources(files, folders, shards, delivery.out))
    return sources


def _sources_in(argument: str, listing: Listing, top: Location) -> list[_Source]:
    place = Location.of(argument)
    images = [file for file in listing.without_litter() if has_image_extension(file.name)]
    if not images and (found := find_shards(argument)):
        return list(found.shards)
    if place.is_file():
        return [SourceImage(argument, place.name, place.relative_to(top), place)]
    if not images:
        raise RaycapError(f"{argument}: holds no images and no shards.")
    folder = argument.rstrip("/") if place.is_dir() else listing.root.uri
    names = {file: file.relative_to(listing.root) for file in images}
    return [
        SourceImage(f"{folder}/{name}", name, file.relative_to(top), file)
        for file, name in names.items()
    ]


def _with_unique_ids(sources: list[_Source]) -> list[_Source]:
    """Files of one name in several folders get their paths for ids."""
    ids = Counter(source.image_id for source in set(sources) if isinstance(source, SourceImage))
    return [
        replace(source, image_id=source.name)
        if isinstance(source, SourceImage) and ids[source.image_id] > 1
        else source
        for source in sources
    ]


def _without_repeats(sources: list[_Source]) -> list[_Source]:
    first: dict[Location, _Source] = {}
    for source in sources:
        first.setdefault(real_name(_location_of(source)), source)
    return list(first.values())


def _location_of(source: _Source) -> Location:
    return source.location if isinstance(source, Shard) else Location.of(source.name)


def _read(
    source: _Source, outputs: list[Output], delivery: Delivery, names: _ShardNames, maker: str
) -> Iterator[_Image | Problem]:
    """An unreadable file or shard is reported, and costs the others nothing."""
    place = _location_of(source)
    try:
        if isinstance(source, Shard):
            yield from _read_shard(source, delivery, names, maker)
            return
        version = source.current_version()
        if (content := read_at_most(place, MAX_MEMBER_BYTES)) is None:
            yield Problem(source.name, f"the file is over {MAX_MEMBER_BYTES >> 20} MiB")
        else:
            yield _Image(replace(source, content=content, version=version), source.name, outputs)
    except DamagedShard as error:
        yield as_problem(error)
    except RaycapError as error:
        if isinstance(error.__cause__, TransientError):
            raise  # The store is down, and each further file would wait as long.
        where = place.uri if isinstance(source, Shard) else source.name
        yield Problem(where, str(error).removeprefix(f"{place}: ").rstrip("."))


def _read_shard(
    shard: Shard, delivery: Delivery, names: _ShardNames, maker: str
) -> Iterator[_Image | Problem]:
    for item in read_shard(shard, need_captions=False):
        if isinstance(item, Problem):
            yield item
            continue
        source = names.source(shard, item)
        outputs = delivery.wanting(source, maker)
        if outputs or not delivery.outputs:
            yield _Image(source, f"{shard.location}: {item.key}", outputs)
