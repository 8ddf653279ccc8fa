"""`--copy-to`: where an image's copy goes, and what it is made from."""

import io

from PIL import ExifTags, Image

from raycap.data import images, metadata
from raycap.data.authors import Existing
from raycap.data.review import ReviewRow
from raycap.data.samples import BadSample
from raycap.data.xmp import XmpEdit
from raycap.delivery.output import (
    SourceImage,
    Sources,
    check_writable,
    real_name,
    resolved,
    with_parents,
)
from raycap.delivery.per_image import PerImage, added_keywords, are_alike, xmp_edit
from raycap.delivery.rules import Decision, Situation
from raycap.errors import RaycapError
from raycap.storage import Location


class Copies(PerImage):
    """Copies the images into the same tree of folders, with their captions embedded."""

    def __init__(self, folder: Location, overwrite: bool) -> None:
        super().__init__(overwrite)
        try:
            check_writable(folder)
        except BadSample as error:
            raise RaycapError(f"--copy-to: {error}.") from error
        self.name = f"copies in {folder}"
        self._folder = folder
        self._claimed: set[Location] = set()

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
        super().check(sources)

    def admit(self, image: SourceImage) -> None:
        if ".." in image.relative.split("/") or "\0" in image.relative:
            raise BadSample(f"its name leads out of {self._folder}")
        if (target := self._holder(image)) in self._claimed:
            raise BadSample(f"another image of this name has the copy {target}")
        self._claimed.add(target)
        extension = target.name.rpartition(".")[2].lower()
        is_writable = extension in metadata.WRITABLE_EXTENSIONS or not images.has_image_extension(
            target.name
        )
        if not (is_writable or self._in_original(image)):
            raise BadSample(metadata.CANNOT_HOLD)

    def _holder(self, image: SourceImage) -> Location:
        return self._folder / image.relative.lstrip("/")

    def _target(self, image: SourceImage, rows: list[ReviewRow]) -> Location:
        return self._holder(image)

    def _there(self, image: SourceImage, target: Location) -> list[Existing]:
        return self._existing.in_photo(target) if target.exists() else self._in_original(image)

    def _in_original(self, image: SourceImage) -> list[Existing]:
        return self._existing.in_photo(image.file or self._holder(image), image.content)

    def _elsewhere(self, image: SourceImage) -> list[Existing]:
        return super()._elsewhere(image) if image.file else self._in_original(image)

    def _is_missing(self, image: SourceImage) -> bool:
        return not self._holder(image).exists()

    def _keep(self, image: SourceImage) -> None:
        if self._is_missing(image):  # So that the tree is complete.
            self._holder(image).write_bytes(image.read_bytes())
        super()._keep(image)

    def _content(
        self, image: SourceImage, target: Location, at: Situation, decision: Decision
    ) -> tuple[bytes | None, list[str]]:
        edit = xmp_edit(at, decision)
        if not target.exists():
            if not edit:
                return image.read_bytes() if at.people else None, []
            return _edited(image.read_bytes(), edit)
        if not edit:
            return None, []
        copy = target.read_bytes()
        edited, added = _edited(copy, edit)
        is_same = are_alike(metadata.read_embedded_xmp(copy), metadata.read_embedded_xmp(edited))
        if is_same and decision.texts == [one.text for one in at.there]:
            return None, added
        # A copy is not made anew without need: it may have been rated or tagged since.
        if not decision.row or _show_the_same(copy, original := image.read_bytes()):
            return edited, added
        if not (at.there or at.record.notes(at.image) or at.overwrite):
            raise BadSample(f"{target} is another picture. --overwrite replaces it")
        return _edited(original, edit)


def _edited(content: bytes, edit: XmpEdit) -> tuple[bytes, list[str]]:
    edited = metadata.edit_image(content, edit)
    before, after = map(metadata.read_embedded_xmp, (content, edited))
    return edited, added_keywords(before, after, edit)


def _show_the_same(copy: bytes, original: bytes) -> bool:
    def shown(content: bytes) -> object:
        images.check(content)
        with Image.open(io.BytesIO(content)) as image:
            return image.size, image.getexif().get(ExifTags.Base.Orientation), image.tobytes()

    return shown(copy) == shown(original)
