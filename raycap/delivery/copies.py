"""Copies of the images, in the same tree of folders, with their captions embedded."""

from raycap.data.images import has_image_extension
from raycap.data.metadata import embedded
from raycap.data.samples import BadSample
from raycap.delivery.output import Line, Output, SourceImage, Sources
from raycap.delivery.paths import check_writable, real_name, resolved, with_parents
from raycap.errors import RaycapError
from raycap.storage import Location


class Copies(Output):
    def __init__(self, folder: Location, overwrite: bool) -> None:
        try:
            check_writable(folder)
        except BadSample as error:
            raise RaycapError(f"--copy-to: {error}.") from error
        self._folder, self._overwrite = folder, overwrite
        self._claimed: set[Location] = set()
        self.kept = f"have a copy in {folder}, or were copied with the caption that they had"

    def check(self, sources: Sources) -> None:
        """Among the originals, a copy could replace one, and would be taken for one next time."""
        files = [image.file for image in sources.files if image.file]
        originals = {spelling(file) for file in files for spelling in (real_name, resolved)}
        folders = set(map(resolved, sources.folders))
        targets = {real_name(self._folder / image.relative) for image in sources.files}
        places = {resolved(self._folder), *(target.parent for target in targets)}
        inside = folders & {up for place in places for up in with_parents(place)}
        for clash in [*inside, *(target.parent for target in targets & originals)][:1]:
            raise RaycapError(
                f"--copy-to {self._folder}: the copies would be among the originals in {clash}. "
                "Choose a folder outside it."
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
            if embedded.read_caption(image.data).text:
                # As it is, so that the tree is complete.
                target.write_bytes(image.read_bytes())
                return False
        extension = target.name.rpartition(".")[2].lower()
        if has_image_extension(target.name) and extension not in embedded.WRITABLE_EXTENSIONS:
            raise BadSample(embedded.CANNOT_HOLD)
        return True

    def write(self, image: SourceImage, line: Line) -> None:
        copy = embedded.with_caption(image.read_bytes(), line["caption"], line["keywords"])
        self._target(image).write_bytes(copy)

    def _target(self, image: SourceImage) -> Location:
        return self._folder / image.relative.lstrip("/")
