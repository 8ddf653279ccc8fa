"""The files among which a dataset's images are sought: in its folder, or in `--images`."""

import functools
from collections.abc import Collection
from dataclasses import replace

from raycap.config import DataConfig
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.sources.zips import ZippedImage, is_zip, zipped_images
from raycap.errors import RaycapError
from raycap.storage import Location, thread_map


class ImageFiles:
    def __init__(self, data: Listing, config: DataConfig) -> None:
        self.data = data
        self.root = Location.of(config.images) if config.images else data.root

    @functools.cached_property
    def listing(self) -> Listing | None:
        """None if the place cannot be listed."""
        if self.data.is_folder and self.root == self.data.root:
            return self.data
        if self.root.is_dir():
            return Listing(self.root, self.root.files(), is_folder=True)
        if is_zip(self.root) and self.root.is_file():
            return Listing(self.root.parent, [self.root])
        return None

    @functools.cached_property
    def loose(self) -> list[Location]:
        files = self.listing.visible() if self.listing else []
        return [file for file in files if has_image_extension(file.name)]

    @functools.cached_property
    def zipped(self) -> dict[Location, ZippedImage]:
        return zipped_images(self.listing) if self.listing else {}

    def for_names(self, names: Collection[str]) -> tuple[Listing, dict[Location, ZippedImage]]:
        """Zip files are opened only if the loose images are too few for the names."""
        if not (listing := self.listing):
            return self._on_web_server(names), {}
        if 2 * len(self.loose) > len(names) or not self.zipped:
            return listing, {}
        return replace(listing, files=[*listing.files, *self.zipped]), self.zipped

    def _on_web_server(self, names: Collection[str]) -> Listing:
        if not self.root.uri.startswith(("http://", "https://")):
            raise RaycapError(f"{self.root}: no such folder of images.")
        # A web server lists nothing, so ask it for each plain name.
        plain = [name for name in names if ".." not in name and "%" not in name]
        files = [self.root / name for name in plain if "://" not in name]
        there = thread_map(Location.is_file, files)
        return Listing(self.root, [file for file, found in zip(files, there, strict=True) if found])
