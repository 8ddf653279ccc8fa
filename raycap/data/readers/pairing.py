"""Which text files are an image's sidecars. This looks only at names.

A sidecar is named after its image, and lies beside it or in a parallel folder.
"""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from raycap.config import DataConfig
from raycap.data.image_names import is_mask_name, masked_stem
from raycap.data.images import has_image_extension
from raycap.data.sample_files import TEXT_FILES, is_caption_name
from raycap.data.samples import split_from_name
from raycap.errors import RaycapError
from raycap.storage import Location

# Each image's sidecars, by the rest of their names after its stem: txt, jpg.txt or en.txt.
Pairs = dict[Location, dict[str, Location]]
_Folders = dict[Location, list[Location]]
_CAPTION_FOLDER = re.compile(r"caption|text|txt|descri", re.IGNORECASE)
_COPY_NUMBER = re.compile(r"(.+)(\(\d+\))")
_VERSION = re.compile(r"(.+)[-_. ]([^\W\d_]+)")
_CUT_LENGTH = 46  # Where Google Takeout cuts a name, before it adds .json.
_MAX_RIVALS = 64


def stem_of(file: Location) -> str:
    return file.name.rpartition(".")[0]


def pair_up(files: list[Location], extensions: tuple[str, ...] = TEXT_FILES) -> Pairs:
    """Pair each image with the sidecars in its own folder."""
    texts = _text_folders(files, extensions)
    images = [file for file in files if has_image_extension(file.name)]
    pairs: Pairs = {image: {} for image in images}
    for folder, its_images in _by_folder(images).items():
        pairs |= _pair(its_images, texts.get(folder, []))
    return pairs


def _pair(images: list[Location], texts: list[Location]) -> Pairs:
    """1.jpg goes with 1.txt and 1.jpg.txt, and with 1.en.txt if other images have such files."""
    by_name, by_stem = {image.name: image for image in images}, defaultdict(list)
    for image in images:
        by_stem[stem_of(image)].append(image)
    names = sorted(by_name)
    pairs: Pairs = defaultdict(dict)
    by_stems = []
    for file in texts:
        key = _longest_key(file.name, by_name, by_stem)
        rest = file.name[len(key) + 1 :].lower()
        is_plain = key in by_stem and "." not in rest
        may_be_cut = file.name.lower().endswith(".json") and not is_plain
        if may_be_cut and (name := _named_by_json(stem_of(file), names, by_name)):
            if name in by_name:
                pairs[by_name[name]].setdefault("json", file)
        elif key in by_name:
            pairs[by_name[key]][file.name[len(stem_of(by_name[key])) + 1 :].lower()] = file
        elif key:
            by_stems.append((key, rest, file))
    uses = Counter(rest for _, rest, _ in by_stems)
    has_own = {image for image, files in pairs.items() if files.keys() - {"json"}}
    for key, rest, file in by_stems:
        if "." not in rest or uses[rest] > 1 or is_caption_name(rest):
            # Beside 1.jpg and 1.jpg.txt, 1.txt is of 1.png.
            for image in [one for one in by_stem[key] if one not in has_own] or by_stem[key]:
                pairs[image][f"more.{rest}" if rest in pairs[image] else rest] = file
    return pairs


def _longest_key(name: str, *keys: Collection[str]) -> str:
    """The longest of the keys that, with a dot, begins `name`, or else the empty string."""
    while (name := name.rpartition(".")[0]) and not any(name in some for some in keys):
        pass
    return name


def _named_by_json(stem: str, names: list[str], known: Collection[str]) -> str | None:
    """The whole name of the image that a .json file is of, whatever follows that name.

    The file's name may be cut short, and a copy's number comes last: a.jpg.info(1) is of a(1).jpg.
    """
    numbered = _COPY_NUMBER.fullmatch(stem)
    start, number = numbered.groups() if numbered else (stem, "")
    name = _longest_key(f"{start}.", known)
    if not name and len(start) >= _CUT_LENGTH:
        at = bisect.bisect_left(names, start)
        longer = [one for one in names[at : at + 2] if one.startswith(start)]
        name = longer[0] if len(longer) == 1 else ""
    before, dot, extension = name.rpartition(".")
    return f"{before}{number}{dot}{extension}" if name else None


def without_masks(pairs: Pairs) -> Pairs:
    """Leave out the images that have no text and were made from one that has.

    Those are named as its mask, or have a word added that others have too, as in 1-edited.jpg.
    """
    captioned = {(image.parent, stem_of(image)) for image, texts in pairs.items() if texts}
    stems = {stem for _, stem in captioned}
    bare = [image for image, texts in pairs.items() if not texts]
    added = {}
    for image in bare:
        if (found := _VERSION.fullmatch(stem_of(image))) and (image.parent, found[1]) in captioned:
            added[image] = found[2]
    uses = Counter(added.values())

    def is_derived(image: Location) -> bool:
        stem = masked_stem(stem_of(image))
        if stem != stem_of(image) and (image.parent, stem.removesuffix(".jpg")) in captioned:
            return True
        return uses[added.get(image, "")] > 1 or (stem in stems and is_mask_name(image.parent.name))

    derived = set(filter(is_derived, bare))
    return {image: texts for image, texts in pairs.items() if image not in derived}


def pair_apart(
    images: list[Location], root: Location, files: list[Location], config: DataConfig
) -> Pairs:
    """images/photo.jpg goes with texts/photo.txt, if the folders share most of their names."""
    by_folder = _by_folder(images)
    texts = {x: its for x, its in _text_folders(files, TEXT_FILES).items() if x not in by_folder}
    holders: dict[str, set[Location]] = defaultdict(set)
    # Where each of many folders has a 1.txt, compare only those that are one step away.
    near: dict[str, set[Location]] = defaultdict(set)
    for folder, its_texts in texts.items():
        for file in its_texts:
            holders[stem_of(file)].add(folder)
        for key in _neighbourhood(folder):
            near[key].add(folder)
    pairs: Pairs = {image: {} for image in images}
    masks = {folder for folder in by_folder if folder != root and is_mask_name(folder.name)}
    photos = {stem_of(image) for image in images if image.parent not in masks}
    for folder, its_images in by_folder.items():
        if folder in masks and masked_stem(stem_of(its_images[0])) in photos:
            continue
        groups = [holders[name] for one in its_images[:20] for name in (stem_of(one), one.name)]
        groups += [near[key] for key in _neighbourhood(folder)]
        rivals = {one for group in groups if len(group) <= _MAX_RIVALS for one in group}
        is_only = len(rivals) == 1 and len(by_folder) == 1
        fitting = {}
        for rival in sorted(rivals):
            if _may_pair(folder, rival, is_only):
                found = _pair(its_images, texts[rival])
                if 2 * len(found) > len(set(map(stem_of, texts[rival]))):
                    fitting[rival] = found
        if fitting:
            pairs |= fitting[_choose_folder(folder, list(fitting), config)]
    return pairs


def _may_pair(images: Location, texts: Location, is_only: bool) -> bool:
    """Folders pair neither across splits, nor as cats/images and dogs/texts would."""
    image_path, text_path = ({*folder.uri.split("/")} for folder in (images, texts))
    splits = [
        split_from_name("/".join(sorted(names)))
        for names in (image_path - text_path, text_path - image_path)
    ]
    if all(splits) and splits[0] != splits[1]:
        return False
    return is_only or not _neighbourhood(images).isdisjoint(_neighbourhood(texts))


def _choose_folder(images: Location, folders: list[Location], config: DataConfig) -> Location:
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
    """A folder's path, whole and without each of its names. Parallel folders share one of these."""
    names = folder.uri.split("/")
    return {folder.uri, *("/".join(names[:at] + names[at + 1 :]) for at in range(len(names)))}


def _text_folders(files: list[Location], extensions: tuple[str, ...]) -> _Folders:
    return _by_folder(x for x in files if x.name.rpartition(".")[2].lower() in extensions)


def _by_folder(files: Iterable[Location]) -> _Folders:
    folders: _Folders = {}
    for file in files:
        folders.setdefault(file.parent, []).append(file)
    return folders
