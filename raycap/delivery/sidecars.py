"""`--sidecar`: which file beside an image takes its caption, and in what form."""

import contextlib

from raycap.data import metadata, xmp
from raycap.data.authors import Existing
from raycap.data.images import has_image_extension
from raycap.data.readers.pairing import stem_of
from raycap.data.review import ReviewRow
from raycap.data.samples import BadSample
from raycap.delivery.output import SourceImage, Sources, check_writable
from raycap.delivery.per_image import PerImage, added_keywords, are_alike, xmp_edit
from raycap.delivery.rules import Decision, Situation, is_known_to
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage import Location


class Sidecars(PerImage):
    """Writes 1.txt or 1.xmp beside 1.jpg."""

    def __init__(self, kind: str, overwrite: bool) -> None:
        super().__init__(overwrite)
        self.name = f".{kind} files"
        self._kind, self._holds_several = kind, kind == "txt"
        self._has_warned = False

    def check(self, sources: Sources) -> None:
        if sources.archives:
            raise RaycapError(
                f"{sources.archives[0]}: images inside a shard, a zip file or a table can have no "
                "sidecars. Unpack them, or use --copy-to."
            )
        super().check(sources)

    def admit(self, image: SourceImage) -> None:
        try:
            check_writable(self._holder(image).parent)
        except BadSample as error:
            raise BadSample(f"{error}. Use --copy-to") from error

    def _holder(self, image: SourceImage) -> Location:
        assert image.file
        return image.file

    def _there(self, image: SourceImage, target: Location) -> list[Existing]:
        if target.is_dir():
            raise BadSample(f"{target} is a folder")
        return self._existing.in_sidecar(self._holder(image), target)

    def _keep(self, image: SourceImage) -> None:
        file = self._holder(image)
        shared = self._existing.sidecars(file).get("txt")
        others = self._existing.namesakes(file)
        is_shared = self._kind == "txt" and others
        if (
            shared
            and is_shared
            and not all(x.note for x in self._existing.in_sidecar(file, shared))
        ):
            raise BadSample(
                f"{shared.name} could be its caption or that of {others[0]}. Rename that file to "
                f"{file.name}.txt or {others[0]}.txt"
            )
        super()._keep(image)

    def _target(self, image: SourceImage, rows: list[ReviewRow]) -> Location:
        """1.jpg and 1.png would share 1.txt, so they get 1.jpg.txt and 1.png.txt."""
        file = self._holder(image)
        if self._kind == "txt" and (corrected := self._corrected_file(file, rows)):
            return corrected
        long, beside = Location(f"{file}.{self._kind}"), self._existing.sidecars(file)
        if not has_image_extension(file.name):
            return long
        if own := beside.get(f"{file.name.rpartition('.')[2].lower()}.{self._kind}"):
            return own
        short = beside.get(self._kind) or file.parent / f"{stem_of(file)}.{self._kind}"
        if not self._existing.namesakes(file):
            return short
        found = self._existing.in_sidecar(file, short)
        if found and all(one.note for one in found):  # It was written for this image.
            return short
        if not self._has_warned:
            self._has_warned = True
            say(
                f"Warning: images that differ only in their extension get sidecars such as {long}. "
                "Not every program reads those."
            )
        return long

    def _corrected_file(self, file: Location, rows: list[ReviewRow]) -> Location | None:
        """The text file whose words the rows show, such as 1.caption or captions/1.txt."""
        showing = [row for row in rows if row.existing]
        texts = self._existing.text_files(file) if showing else []
        found = (one for text in texts for one in self._existing.in_sidecar(file, text))
        known = (x for x in found for y in showing if is_known_to(x, y, self._origin(file, y)))
        return next((one.file for one in known), None)

    def _content(
        self, image: SourceImage, target: Location, at: Situation, decision: Decision
    ) -> tuple[bytes | None, list[str]]:
        if self._kind == "txt":
            if decision.texts == [one.text for one in at.there]:
                return None, []
            # Readers take each line for a caption.
            lines = "".join(f"{' '.join(text.split())}\n" for text in decision.texts)
            return lines.encode(errors="surrogateescape"), []
        packet = target.read_bytes() if target.is_file() else b""
        before = xmp.read_xmp(packet)
        if not (edit := xmp_edit(at, decision)):
            return None, []
        in_photo: list[str] = []
        with contextlib.suppress(BadSample):  # With damaged metadata, a sidecar is the only way.
            in_photo = metadata.read_embedded_caption(image.data).keywords
        edited = xmp.edit_xmp(packet, edit, in_photo)
        after = xmp.read_xmp(edited)
        content = b"" if xmp.is_blank(edited) else edited
        return None if are_alike(before, after) else content, added_keywords(before, after, edit)
