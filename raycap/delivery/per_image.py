"""`--sidecar` and `--copy-to`: a file for each image, which holds its caption."""

from collections import Counter
from typing import NamedTuple

from raycap.data import metadata
from raycap.data.images import has_image_extension
from raycap.data.metadata import PhotoCaption
from raycap.data.readers.pairing import pair_up, stem_of
from raycap.data.samples import BadSample
from raycap.delivery.output import (
    Line,
    Output,
    SourceImage,
    Sources,
    check_writable,
    real_name,
    resolved,
    with_parents,
)
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage import Location


class _Folder(NamedTuple):
    sidecars: dict[Location, dict[str, Location]]  # Those that each image had at the start.
    stems: Counter[str]  # Of its images, without case, which macOS and Windows ignore.


class Sidecars(Output):
    """Writes 1.txt or 1.xmp beside 1.jpg."""

    def __init__(self, kind: str, overwrite: bool) -> None:
        self._kind, self._overwrite = kind, overwrite
        self._folders: dict[Location, _Folder] = {}
        self._has_warned = False
        self.skip_reason = "have a .txt file"
        if kind == "xmp":
            self.skip_reason = "have a caption in an .xmp file or inside them"

    def check(self, sources: Sources) -> None:
        if sources.archives:
            raise RaycapError(
                f"{sources.archives[0]}: images inside a shard, a zip file or a table can have no "
                "sidecars. Unpack them, or use --copy-to."
            )

    def wants(self, image: SourceImage) -> bool:
        assert image.file
        if not self._overwrite and self._is_described(image):
            return False
        try:
            check_writable(image.file.parent)
        except BadSample as error:
            raise BadSample(f"{error}. Use --copy-to") from error
        return True

    def write(self, image: SourceImage, line: Line) -> None:
        assert image.file
        target = self._target(image.file)
        exists = target.exists()
        if exists and not self._overwrite and self._has_caption(target):
            raise BadSample(f"{target.name} appeared in the meantime, and is kept")
        if self._kind == "txt":
            # Readers take each line for a caption.
            lines = (" ".join(text.split()) for text in line.get("captions", [line["caption"]]))
            target.write_bytes("".join(f"{text}\n" for text in lines).encode())
        elif exists:
            with metadata.open_xmp_sidecar(target) as packet:
                target.write_bytes(
                    metadata.xmp_with_caption(packet, line["caption"], line["keywords"])
                )
        else:
            # Programs take a sidecar's keywords in place of the photo's own.
            keywords = [*_embedded_caption(image).keywords, *line["keywords"]]
            target.write_bytes(metadata.xmp_with_caption(b"", line["caption"], keywords))

    def _is_described(self, image: SourceImage) -> bool:
        """Readers prefer an .xmp file to the photo's own caption, and .txt to .caption."""
        assert image.file
        if any(map(self._has_caption, self._sidecars(image.file))):
            return True
        if self._kind == "xmp":
            return bool(_embedded_caption(image).text)
        return bool(self._sidecar(image.file, "caption"))

    def _has_caption(self, sidecar: Location) -> bool:
        """A raw developer writes an .xmp file for every photo, with only its rating and edits."""
        if self._kind == "txt":
            return True
        with metadata.open_xmp_sidecar(sidecar) as packet:
            fields = metadata.read_xmp(packet)
        return bool(metadata.first_caption([*fields.descriptions, *fields.alt_texts]))

    def _sidecars(self, file: Location) -> list[Location]:
        """Both 1.jpg.xmp and 1.xmp may be there."""
        short = self._folder(file.parent).sidecars.get(file, {}).get(self._kind)
        return list(filter(None, {self._existing(file), short}))

    def _sidecar(self, file: Location, kind: str) -> Location | None:
        found = self._folder(file.parent).sidecars.get(file, {})
        return found.get(f"{file.name.rpartition('.')[2].lower()}.{kind}") or found.get(kind)

    def _existing(self, file: Location) -> Location | None:
        if has_image_extension(file.name):
            return self._sidecar(file, self._kind)
        sidecar = Location(f"{file}.{self._kind}")
        return sidecar if sidecar.exists() else None

    def _target(self, file: Location) -> Location:
        """1.jpg and 1.png would share 1.txt, so they get 1.jpg.txt and 1.png.txt."""
        long = Location(f"{file}.{self._kind}")
        existing = self._existing(file)
        if existing and stem_of(existing) == file.name:
            return existing
        if not has_image_extension(file.name):
            return long
        if self._folder(file.parent).stems[stem_of(file).casefold()] < 2:
            return existing or file.parent / f"{stem_of(file)}.{self._kind}"
        if not self._has_warned:
            self._has_warned = True
            say(
                f"Warning: images that differ only in their extension get sidecars such as {long}. "
                "Not every program reads those."
            )
        return long

    def _folder(self, folder: Location) -> _Folder:
        """Listed once, which on S3 saves several requests for each image."""
        if folder not in self._folders:
            pairs = pair_up(folder.children(), (self._kind, "caption"))
            self._folders[folder] = _Folder(pairs, Counter(stem_of(x).casefold() for x in pairs))
        return self._folders[folder]


def _embedded_caption(image: SourceImage) -> PhotoCaption:
    try:
        return metadata.read_embedded_caption(image.data)
    except BadSample:  # For a photo with damaged metadata, a sidecar is the only way.
        return PhotoCaption("", [])


class Copies(Output):
    """Copies the images into the same tree of folders, with their captions embedded."""

    def __init__(self, folder: Location, overwrite: bool) -> None:
        try:
            check_writable(folder)
        except BadSample as error:
            raise RaycapError(f"--copy-to: {error}.") from error
        self._folder, self._overwrite = folder, overwrite
        self._claimed: set[Location] = set()
        self.skip_reason = f"have a copy in {folder}, or were copied with the caption that they had"

    def check(self, sources: Sources) -> None:
        """Among the originals, a copy could replace one, and would be taken for one next time."""
        files = [image.file for image in sources.files if image.file]
        originals = {spelling(file) for file in files for spelling in (real_name, resolved)}
        folders = set(map(resolved, sources.folders))
        targets = {real_name(self._folder / image.relative) for image in sources.files}
        places = {resolved(self._folder), *(target.parent for target in targets)}
        inside = folders & {up for place in places for up in with_parents(place)}
        if clashes := [*inside, *(target.parent for target in targets & originals)]:
            raise RaycapError(
                f"--copy-to {self._folder}: the copies would be among the originals in "
                f"{clashes[0]}. Choose a folder outside it."
            )

    def wants(self, image: SourceImage) -> bool:
        if ".." in image.relative.split("/") or "\0" in image.relative:
            raise BadSample(f"its name leads out of {self._folder}")
        if (target := self._target(image)) in self._claimed:
            raise BadSample(f"another image of this name has the copy {target}")
        self._claimed.add(target)
        if not self._overwrite:
            if target.exists():
                return False
            if metadata.read_embedded_caption(image.data).text:
                # As it is, so that the tree is complete.
                target.write_bytes(image.read_bytes())
                return False
        extension = target.name.rpartition(".")[2].lower()
        if has_image_extension(target.name) and extension not in metadata.WRITABLE_EXTENSIONS:
            raise BadSample(metadata.CANNOT_HOLD)
        return True

    def write(self, image: SourceImage, line: Line) -> None:
        copy = metadata.image_with_caption(image.read_bytes(), line["caption"], line["keywords"])
        self._target(image).write_bytes(copy)

    def _target(self, image: SourceImage) -> Location:
        return self._folder / image.relative.lstrip("/")
