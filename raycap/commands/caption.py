"""`raycap caption`: finding the images that its arguments name, and captioning them in turn."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from raycap.captioner import Captioner
from raycap.data import images
from raycap.data.batching import take_batch
from raycap.data.listing import list_files, read_at_most
from raycap.data.samples import BadSample, Problem
from raycap.data.shards import DamagedShard, Shard, find_shards, read_shard
from raycap.data.shards.shard_set import as_problem
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.errors import RaycapError
from raycap.models.loading import find_model, load_ensemble
from raycap.progress import Progress
from raycap.recipes.ignored import warn_of
from raycap.storage import Location
from raycap.storage.remote import TransientError

_BATCH = 32
_FIRST_BATCHES = (1, 3, 12)


@dataclass(frozen=True)
class _File:
    path: str
    image_id: str


@dataclass(frozen=True)
class _Image:
    name: str
    image_id: int | str
    content: bytes


@dataclass(frozen=True)
class CaptionedImage:
    image_id: int | str
    line: dict[str, Any]  # image, caption, skeleton and attributes


@dataclass(frozen=True)
class CaptionRequest:
    models: list[str]
    settings: dict[str, float | str | None]
    n_best: int | None = None
    seed: int | None = None
    attention: str | None = None  # A folder to draw in.


def caption_all(
    request: CaptionRequest, arguments: list[str]
) -> Iterator[CaptionedImage | Problem]:
    """An unreadable image or shard is reported, and costs the others nothing."""
    sources = _with_unique_ids([source for argument in arguments for source in _sources(argument)])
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
    stream = (item for source in sources for item in _images(source))
    counts = [source.samples if isinstance(source, Shard) else 1 for source in sources]
    total = None if None in counts else sum(filter(None, counts))
    with Progress("caption", total, "images", bar=False) as progress:
        while batch := take_batch(stream, next(sizes), _weight):
            yield from (item for item in batch if isinstance(item, Problem))
            usable = [item for item in batch if isinstance(item, _Image)]
            found = captioner.n_best([x.content for x in usable], request.n_best or 1, **settings)
            for image, captions in zip(usable, found, strict=True):
                line = {"image": image.name} | asdict(captions[0])
                del line["score"]
                if request.n_best:
                    line["n_best"] = list(map(asdict, captions))
                if draw:
                    line["attention"] = str(draw(image.name, image.content))
                yield CaptionedImage(image.image_id, line)
            progress.advance(len(batch))


def _attention_writer(request: CaptionRequest, folder: str) -> Callable[[str, bytes], Location]:
    from raycap.web.attention.files import AttentionFiles

    model = find_model(request.models[0])
    sampled = model.decoding().updated(**request.settings).top_p
    if sampled or len(request.models) > 1 or (request.n_best or 1) > 1:
        raise RaycapError(
            "--attention draws one model's best caption. Leave out --with, --n-best and --top-p."
        )
    return AttentionFiles(model, Location.of(folder), request.settings).write


def check_results_file(out: str) -> Location:
    """Before the work, and because `--out *.jpg` would otherwise write over a photo."""
    file = Location.of(out)
    if file.is_dir():
        raise RaycapError(f"--out {out}: is a folder. Name a .json file.")
    if file.exists() and file.info().size and not _holds_results(file):
        raise RaycapError(f"--out {out}: exists and is no results file. Choose another name.")
    return file


def _holds_results(file: Location) -> bool:
    try:
        return all(row.keys() == {"image_id", "caption"} for row in file.read_json())
    except (RaycapError, AttributeError, TypeError):
        return False


def _sources(argument: str) -> list[Shard | _File]:
    place = Location.of(argument)
    listing = list_files(place)
    root, files = listing.root, listing.files
    loose = [f for f in files if images.has_image_extension(f.name) and not f.name.startswith(".")]
    if not loose and (found := find_shards(argument)):
        return list(found.shards)
    if place.is_file():
        return [_File(argument, place.name)]
    if not loose:
        raise RaycapError(f"{argument}: holds no images and no shards.")
    folder = argument.rstrip("/") if place.is_dir() else root.uri
    return [_File(f"{folder}/{name}", name) for name in (f.relative_to(root) for f in loose)]


def _with_unique_ids(sources: list[Shard | _File]) -> list[Shard | _File]:
    """Files of one name in several folders get their paths for ids."""
    ids = Counter(source.image_id for source in set(sources) if isinstance(source, _File))
    return [
        _File(one.path, one.path) if isinstance(one, _File) and ids[one.image_id] > 1 else one
        for one in sources
    ]


def _weight(item: _Image | Problem) -> int:
    return len(item.content) if isinstance(item, _Image) else 0


def _images(source: Shard | _File) -> Iterator[_Image | Problem]:
    place = Location.of(source.path) if isinstance(source, _File) else source.location
    try:
        yield from (
            [_file_image(source, place)] if isinstance(source, _File) else _shard_images(source)
        )
    except DamagedShard as error:
        yield as_problem(error)
    except RaycapError as error:
        if isinstance(error.__cause__, TransientError):
            raise  # The store is down, and each further file would wait as long.
        where = source.path if isinstance(source, _File) else place.uri
        yield Problem(where, str(error).removeprefix(f"{place}: ").rstrip("."))


def _file_image(file: _File, place: Location) -> _Image | Problem:
    if (content := read_at_most(place, MAX_MEMBER_BYTES)) is None:
        return Problem(file.path, f"the file is over {MAX_MEMBER_BYTES >> 20} MiB")
    return _checked(_Image(file.path, file.image_id, content), file.path)


def _shard_images(source: Shard) -> Iterator[_Image | Problem]:
    for item in read_shard(source, need_captions=False):
        if isinstance(item, Problem):
            yield item
        else:
            image = _Image(item.entry.file_name, item.entry.image_id, item.image)
            yield _checked(image, f"{source.location}: {item.key}")


def _checked(image: _Image, where: str) -> _Image | Problem:
    try:
        images.check(image.content)
    except BadSample as error:
        return Problem(where, str(error))
    return image
