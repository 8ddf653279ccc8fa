"""A location as a pyarrow filesystem and path, which is how Ray takes its storage.

pyarrow's own S3 client would have other credentials and retries, and asks a metadata service.
"""

import io
from typing import NoReturn

import pyarrow as pa
from pyarrow import fs

from raycap.storage.location import Location
from raycap.storage.store import Info


def as_filesystem(place: Location) -> tuple[fs.FileSystem, str]:
    if place.is_local:
        return fs.LocalFileSystem(), place.path
    return fs.PyFileSystem(_Handler(place.scheme)), place.path


def location_on(files: fs.FileSystem, path: str) -> Location | None:
    """The reverse of `as_filesystem`, or None for a remote filesystem that it did not make."""
    handler = getattr(files, "handler", None)
    if isinstance(handler, _Handler):
        return handler.location(path)
    return Location.of(path) if isinstance(files, fs.LocalFileSystem) else None


class _Handler(fs.FileSystemHandler):
    def __init__(self, scheme: str) -> None:
        self.scheme = scheme

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler) and other.scheme == self.scheme

    def location(self, path: str) -> Location:
        return Location(self.scheme + self.normalize_path(path))

    def get_type_name(self) -> str:
        return self.scheme.removesuffix("://")

    def normalize_path(self, path: str) -> str:
        return path.rstrip("/")

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [_file_info(path, self.location(path).info()) for path in paths]

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        folder = self.location(selector.base_dir)
        found = folder.store.entries(folder.path, selector.recursive)
        # S3 lists no folders below the first, and pyarrow copies files only into listed ones.
        for path in list(found):
            parent = path.rpartition("/")[0]
            while len(parent) > len(folder.path):
                found.setdefault(parent, Info(is_dir=True))
                parent = parent.rpartition("/")[0]
        return [_file_info(path, found[path]) for path in sorted(found)]

    def open_input_file(self, path: str) -> pa.NativeFile:
        return self.location(path).open()

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        return pa.PythonFile(_Upload(self.location(path)), mode="w")

    def delete_file(self, path: str) -> None:
        self.location(path).remove()

    def create_dir(self, path: str, recursive: bool) -> None:
        """Object stores have no folders to create."""

    def _unsupported(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"Use a client for {self.scheme} to change these files.")

    open_input_stream = open_input_file
    delete_dir = delete_file
    move = copy_file = open_append_stream = _unsupported
    delete_dir_contents = delete_root_dir_contents = _unsupported


class _Upload(io.BytesIO):
    def __init__(self, target: Location) -> None:
        super().__init__()
        self.target = target

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self.target.write_bytes(content)


def _file_info(path: str, info: Info) -> fs.FileInfo:
    if info.is_file:
        return fs.FileInfo(path, fs.FileType.File, size=info.size)
    return fs.FileInfo(path, fs.FileType.Directory if info.is_dir else fs.FileType.NotFound)
