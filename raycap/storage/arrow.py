"""Any filesystem that pyarrow knows."""

from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from raycap.errors import RaycapError
from raycap.storage.store import Info


class ArrowStore:
    def __init__(self, root: str | None = None) -> None:
        self.files, self.host, self.top = fs.LocalFileSystem(), "", ""
        if not root:
            return
        try:
            self.files, child = fs.FileSystem.from_uri(f"{root}/_")
        except (pa.ArrowException, OSError) as error:
            raise RaycapError(f"{root}: cannot be opened: {error}") from error
        # raycap's paths begin with the URI's host. pyarrow's may begin with a bucket or a slash.
        self.host, self.top = f"{root.partition('://')[2]}/", child.removesuffix("_")

    def _own(self, path: str) -> str:
        return (self.top + f"{path}/".removeprefix(self.host)).rstrip("/") or self.top or "/"

    def info(self, path: str) -> Info:
        return _info(self.files.get_file_info(self._own(path)))

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        selector = fs.FileSelector(self._own(folder), allow_not_found=True, recursive=recursive)
        try:
            found = self.files.get_file_info(selector)
            return {self.host + one.path.removeprefix(self.top): _info(one) for one in found}
        except UnicodeDecodeError as error:
            name = error.object.decode(errors="backslashreplace")
            raise RaycapError(f"{name}: this file's name is not UTF-8. Rename it.") from error

    def open(self, path: str) -> pa.NativeFile:
        return self.files.open_input_file(self._own(path))

    def read(self, path: str, offset: int = 0, size: int | None = None) -> bytes:
        with self.open(path) as file:
            return bytes(file.read() if size is None else file.read_at(size, offset))

    def commit(self, finished: Path, path: str) -> None:
        if isinstance(self.files, fs.LocalFileSystem):
            finished.replace(path)
        else:
            fs.copy_files(str(finished), self._own(path), destination_filesystem=self.files)

    def remove(self, path: str) -> None:
        if (found := self.info(path)).is_dir:
            self.files.delete_dir(self._own(path))
        elif found.is_file:
            self.files.delete_file(self._own(path))


def _info(found: fs.FileInfo) -> Info:
    return Info(found.is_file, found.type == fs.FileType.Directory, found.size, found.mtime_ns)
