"""Which text files belong to which image: those beside it, or those in a parallel folder."""

import re
from collections import defaultdict

from raycap.config import DataConfig
from raycap.data.image_names import is_mask_name, masked_stem
from raycap.data.images import has_image_extension
from raycap.data.samples import split_from_name
from raycap.data.shards.members import TEXT_EXTENSIONS
from raycap.errors import RaycapError
from raycap.storage import Location

Pairs = dict[Location, dict[str, Location]]  # Each image's text files, by extension.
_Folders = dict[Location, dict[str, dict[str, Location]]]  # Text files by folder, stem, extension.
_CAPTION_FOLDER = re.compile(r"caption|text|txt|descri", re.IGNORECASE)
_MAX_RIVALS = 64
_TEXT_FILES = (*TEXT_EXTENSIONS, "json")


def pair_up(files: list[Location], extensions: tuple[str, ...] = _TEXT_FILES) -> Pairs:
    """photo.jpg goes with photo.txt or photo.jpg.txt."""
    texts = _by_folder(files, extensions)
    images = (file for file in files if has_image_extension(file.name))
    return {image: _texts_of(image, texts.get(image.parent, {})) for image in images}


def without_masks(pairs: Pairs) -> Pairs:
    """Leave out masks and the like: they have no text, and are named after an image that has."""
    captioned = {(image.parent, _stem(image)) for image, texts in pairs.items() if texts}
    stems = {stem for _, stem in captioned}

    def is_mask(image: Location) -> bool:
        stem = masked_stem(_stem(image))
        if stem != _stem(image) and (image.parent, stem.removesuffix(".jpg")) in captioned:
            return True
        return stem in stems and is_mask_name(image.parent.name)

    return {image: texts for image, texts in pairs.items() if texts or not is_mask(image)}


def pair_apart(
    images: list[Location], root: Location, files: list[Location], config: DataConfig
) -> Pairs:
    """images/photo.jpg goes with texts/photo.txt, if the folders share most of their names."""
    texts = _by_folder(files)
    by_folder: dict[Location, list[Location]] = defaultdict(list)
    for image in images:
        by_folder[image.parent].append(image)
    holders: dict[str, list[Location]] = defaultdict(list)
    for folder, stems in texts.items():
        for stem in stems if folder not in by_folder else ():
            holders[stem].append(folder)
    # Where each of many folders has a 1.txt, compare only those that are one step away.
    near: dict[str, list[Location]] = defaultdict(list)
    for folder in texts:
        for key in _neighbourhood(folder) if folder not in by_folder else ():
            near[key].append(folder)
    pairs: Pairs = {image: {} for image in images}
    masks = {folder for folder in by_folder if folder != root and is_mask_name(folder.name)}
    photos = {_stem(image) for image in images if image.parent not in masks}
    for folder, own in by_folder.items():
        if folder in masks and masked_stem(_stem(own[0])) in photos:
            continue
        groups = [holders.get(name, []) for one in own[:20] for name in (_stem(one), one.name)]
        groups += [near.get(key, []) for key in _neighbourhood(folder)]
        rivals = {one for group in groups if len(group) <= _MAX_RIVALS for one in group}
        fitting = [
            one
            for one in sorted(rivals)
            if _may_pair(folder, one, by_folder, len(rivals))
            and 2 * sum(bool(_texts_of(image, texts[one])) for image in own) > len(texts[one])
        ]
        if fitting:
            chosen = texts[_choose(folder, fitting, config)]
            pairs |= {image: _texts_of(image, chosen) for image in own}
    return pairs


def _may_pair(
    images: Location, texts: Location, image_folders: dict[Location, list[Location]], rivals: int
) -> bool:
    """Not across splits, and not cats/images with dogs/texts."""
    own, other = ({*folder.uri.split("/")} for folder in (images, texts))
    splits = [split_from_name("/".join(sorted(names))) for names in (own - other, other - own)]
    if all(splits) and splits[0] != splits[1]:
        return False
    is_only = rivals == 1 and len(image_folders) == 1
    return is_only or not _neighbourhood(images).isdisjoint(_neighbourhood(texts))


def _choose(images: Location, folders: list[Location], config: DataConfig) -> Location:
    def differing(folder: Location) -> set[str]:
        return {*folder.uri.lower().split("/")} - {*images.uri.lower().split("/")}

    named = {name.lower().strip("/") for name in config.caption_column or ()}
    for test in (named.intersection, lambda names: any(map(_CAPTION_FOLDER.search, names))):
        folders = [folder for folder in folders if test(differing(folder))] or folders
    if len(folders) > 1:
        example = min(differing(folders[0]), default=folders[0].name)
        raise RaycapError(
            f"{folders[0]} and {folders[1]} could both hold the captions of {images}. "
            f"Choose with --caption-column, as in --caption-column {example}."
        )
    return folders[0]


def _neighbourhood(folder: Location) -> set[str]:
    """Its path, and that path without each of its names. Parallel folders share one of these."""
    names = folder.uri.split("/")
    return {folder.uri, *("/".join(names[:at] + names[at + 1 :]) for at in range(len(names)))}


def _by_folder(files: list[Location], extensions: tuple[str, ...] = _TEXT_FILES) -> _Folders:
    texts: _Folders = {}
    for file in files:
        stem, _, extension = file.name.rpartition(".")
        if extension.lower() in extensions:
            texts.setdefault(file.parent, {}).setdefault(stem, {})[extension.lower()] = file
    return texts


def _texts_of(image: Location, texts: dict[str, dict[str, Location]]) -> dict[str, Location]:
    return texts.get(_stem(image), {}) | texts.get(image.name, {})


def _stem(file: Location) -> str:
    return file.name.rpartition(".")[0]
