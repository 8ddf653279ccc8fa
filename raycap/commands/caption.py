"""`raycap caption`: finding the images that its arguments name, and captioning them in turn."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from raycap.captioner import Captioner, ScoredCaption
from raycap.data import images
from raycap.data.batching import take_batch
from raycap.data.listing import Listing, list_files, read_at_most
from raycap.data.samples import BadSample, Problem
from raycap.data.shards import DamagedShard, Shard, find_shards, read_shard
from raycap.data.shards.shard_set import as_problem
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.delivery import Delivery, DeliveryOptions, Output, SourceImage, Sources
from raycap.delivery.paths import common_folder, real_name
from raycap.errors import ConstraintsNotMet, RaycapError
from raycap.models.loading import find_model, load_ensemble
from raycap.progress import Progress
from raycap.recipes.ignored import warn_of
from raycap.storage import Location
from raycap.storage.remote import TransientError

_BATCH = 32
_FIRST_BATCHES = (1, 3, 12)


@dataclass(frozen=True)
class _Image:
    source: SourceImage
    content: bytes
    outputs: list[Output]  # Those that lack its caption.


@dataclass(frozen=True)
class CaptionedImage:
    image_id: int | str
    line: dict[str, Any]  # `image`, and the fields of a Caption


@dataclass(frozen=True)
class CaptionRequest:
    models: list[str]
    settings: dict[str, Any]  # The decoding settings. None keeps the tuned value.
    n_best: int | None = None
    seed: int | None = None
    attention: str | None = None  # A folder to draw in.


def caption_all(
    request: CaptionRequest, arguments: list[str], delivery: Delivery | None = None
) -> Iterator[CaptionedImage | Problem]:
    """An unreadable image or shard is reported, and costs the others nothing."""
    delivery = delivery or Delivery(DeliveryOptions())
    sources = _all_sources(arguments, delivery)
    models = load_ensemble(request.models)
    captioner, settings = Captioner(models), request.settings
    # An image can take seconds, and the first captions should not wait for a whole batch.
    first = _FIRST_BATCHES if models[0].model.config.capabilities.pretrained else ()
    sizes = itertools.chain(first, itertools.repeat(_BATCH))
    captioner.caption([], **settings)  # Checks the settings.
    unread = settings.keys() - models[0].model.config.capabilities.settings - {"plain"}
    given = [name for name, value in settings.items() if value is not None]
    warn_of(dict.fromkeys(unread, "this model has no such decoding setting"), given)
    draw = _attention_writer(request, request.attention) if request.attention else None
    if request.seed is not None:
        torch.manual_seed(request.seed)
    # Files are asked about at once, so that the time left counts only the work that remains.
    planned: list[tuple[Shard | SourceImage, list[Output]]] = []
    for source in sources:
        outputs, problems = ([], []) if isinstance(source, Shard) else delivery.wanting(source)
        yield from problems
        if isinstance(source, Shard) or outputs or not delivery.outputs:
            planned.append((source, outputs))
    stream = (item for source, outputs in planned for item in _images(source, outputs, delivery))
    counts = [source.samples if isinstance(source, Shard) else 1 for source, _ in planned]
    total = None if None in counts else sum(filter(None, counts))
    with Progress("caption", total, "images", bar=False) as progress:
        while batch := take_batch(stream, next(sizes), _weight):
            yield from (item for item in batch if isinstance(item, Problem))
            usable = [item for item in batch if isinstance(item, _Image)]
            for image, captions in zip(usable, _caption(captioner, usable, request), strict=True):
                if isinstance(captions, Problem):
                    yield captions
                    continue
                line = {"image": image.source.name} | asdict(captions[0])
                del line["score"]
                if request.n_best:
                    line["n_best"] = list(map(asdict, captions))
                if draw:
                    line["attention"] = str(draw(image.source.name, image.content))
                loaded = replace(image.source, content=image.content)
                yield from delivery.write(image.outputs, loaded, line)
                yield CaptionedImage(image.source.image_id, line)
            delivery.checkpoint()
            progress.advance(len(batch))


def _caption(
    captioner: Captioner, batch: list[_Image], request: CaptionRequest
) -> list[list[ScoredCaption] | Problem]:
    """Constraints that fail on one image cost the others nothing."""
    try:
        contents = [image.content for image in batch]
        return [*captioner.n_best(contents, request.n_best or 1, **request.settings)]
    except ConstraintsNotMet as error:
        if len(batch) == 1:
            return [Problem(batch[0].source.name, str(error).rstrip("."))]
        return [result for image in batch for result in _caption(captioner, [image], request)]


def _attention_writer(request: CaptionRequest, folder: str) -> Callable[[str, bytes], Location]:
    from raycap.web.attention.files import AttentionFiles

    model = find_model(request.models[0])
    sampled = model.decoding().updated(**request.settings).top_p
    if sampled or len(request.models) > 1 or (request.n_best or 1) > 1:
        raise RaycapError(
            "--attention draws one model's best caption. Leave out --with, --n-best and --top-p."
        )
    return AttentionFiles(model, Location.of(folder), request.settings).write


def _all_sources(arguments: list[str], delivery: Delivery) -> list[Shard | SourceImage]:
    listings = [list_files(Location.of(argument)) for argument in arguments]
    top = common_folder(listing.root for listing in listings)
    pairs = list(zip(arguments, listings, strict=True))
    sources = _with_unique_ids([source for pair in pairs for source in _sources(*pair, top)])
    if delivery.resumes:
        sources = _without_repeats(sources)
    files = [source for source in sources if isinstance(source, SourceImage)]
    folders = [x.root for argument, x in pairs if x.files != [Location.of(argument)]]
    shards = [source.location for source in sources if isinstance(source, Shard)]
    delivery.check(Sources(files, folders, shards))
    return sources


def _sources(argument: str, listing: Listing, top: Location) -> list[Shard | SourceImage]:
    place, root, files = Location.of(argument), listing.root, listing.files
    loose = [f for f in files if images.has_image_extension(f.name) and not f.name.startswith(".")]
    if not loose and (found := find_shards(argument)):
        return list(found.shards)
    if place.is_file():
        return [SourceImage(argument, place.name, place.relative_to(top), place)]
    if not loose:
        raise RaycapError(f"{argument}: holds no images and no shards.")
    folder = argument.rstrip("/") if place.is_dir() else root.uri
    return [
        SourceImage(f"{folder}/{name}", name, file.relative_to(top), file)
        for file, name in ((file, file.relative_to(root)) for file in loose)
    ]


def _with_unique_ids(sources: list[Shard | SourceImage]) -> list[Shard | SourceImage]:
    """Files of one name in several folders get their paths for ids."""
    ids = Counter(source.image_id for source in set(sources) if isinstance(source, SourceImage))
    return [
        replace(one, image_id=one.name)
        if isinstance(one, SourceImage) and ids[one.image_id] > 1
        else one
        for one in sources
    ]


def _without_repeats(sources: list[Shard | SourceImage]) -> list[Shard | SourceImage]:
    first: dict[Location, Shard | SourceImage] = {}
    for source in sources:
        first.setdefault(real_name(_place(source)), source)
    return list(first.values())


def _place(source: Shard | SourceImage) -> Location:
    return source.location if isinstance(source, Shard) else Location.of(source.name)


def _weight(item: _Image | Problem) -> int:
    return len(item.content) if isinstance(item, _Image) else 0


def _images(
    source: Shard | SourceImage, outputs: list[Output], delivery: Delivery
) -> Iterator[_Image | Problem]:
    place = _place(source)
    try:
        if isinstance(source, Shard):
            yield from _shard_images(source, delivery)
        elif (content := read_at_most(place, MAX_MEMBER_BYTES)) is None:
            yield Problem(source.name, f"the file is over {MAX_MEMBER_BYTES >> 20} MiB")
        else:
            yield _checked(_Image(source, content, outputs), source.name)
    except DamagedShard as error:
        yield as_problem(error)
    except RaycapError as error:
        if isinstance(error.__cause__, TransientError):
            raise  # The store is down, and each further file would wait as long.
        where = place.uri if isinstance(source, Shard) else source.name
        yield Problem(where, str(error).removeprefix(f"{place}: ").rstrip("."))


def _shard_images(shard: Shard, delivery: Delivery) -> Iterator[_Image | Problem]:
    for item in read_shard(shard, need_captions=False):
        if isinstance(item, Problem):
            yield item
            continue
        name = item.entry.file_name
        source = SourceImage(name, item.entry.image_id, name, content=item.image)
        outputs, problems = delivery.wanting(source)
        yield from problems
        if outputs or not delivery.outputs:
            yield _checked(_Image(source, item.image, outputs), f"{shard.location}: {item.key}")


def _checked(image: _Image, where: str) -> _Image | Problem:
    try:
        images.check(image.content)
    except BadSample as error:
        return Problem(where, str(error))
    return image
