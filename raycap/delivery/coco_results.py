"""A COCO results file. It is there to be scored, so it is written whole or not at all."""

from raycap.delivery.output import Line, Output, SourceImage
from raycap.errors import RaycapError
from raycap.storage import Location


class CocoResults(Output):
    def __init__(self, file: Location) -> None:
        # `--out *.jpg` would otherwise write over a photo, so --overwrite does not lift this.
        if file.exists() and file.info().size and not _holds_results(file):
            raise RaycapError(f"--out {file}: exists and is no results file. Choose another name.")
        self._file = file
        self._rows: list[Line] = []

    def wants(self, image: SourceImage) -> bool:
        return True

    def write(self, image: SourceImage, line: Line) -> None:
        self._rows.append({"image_id": image.image_id, "caption": line["caption"]})

    def close(self, is_complete: bool) -> None:
        if is_complete and self._rows:
            self._file.write_json(self._rows)


def _holds_results(file: Location) -> bool:
    try:
        return all(row.keys() == {"image_id", "caption"} for row in file.read_json())
    except (RaycapError, AttributeError, TypeError):
        return False
