"""`raycap.BatchCaptioner`: captioning in Ray Data's `map_batches`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from raycap.captioner import Captioner, ModelLike
from raycap.config.decoding import Setting
from raycap.data.dataset_rows import image_of
from raycap.errors import RaycapError
from raycap.progress import say

COLUMNS = {
    "caption": pa.string(),
    "skeleton": pa.list_(pa.string()),
    "attributes": pa.list_(pa.list_(pa.string())),
    "confidence": pa.float64(),
    "calibrated": pa.bool_(),
    "keywords": pa.list_(pa.string()),
    "error": pa.string(),
}
_IMAGES_AT_ONCE = 64


class BatchCaptioner:
    """Adds `caption` to rows with an `image`.

        dataset.map_batches(raycap.BatchCaptioner, fn_constructor_args=[MODEL])

    The models and `settings` are as for `Captioner`. An actor uses the GPU that Ray gave it, or
    else its CPUs. An unusable image gets a null caption and a warning. With `details`, there is no
    warning, and rows also get `skeleton`, `attributes`, `confidence`, `calibrated`, `keywords` and
    `error`.
    """

    def __init__(
        self,
        model: ModelLike,
        *others: ModelLike,
        device: str | None = None,
        image_column: str = "image",
        details: bool = False,
        **settings: Setting,
    ) -> None:
        # Ray does not hide the node's GPUs from an actor that asked for none.
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            device = device or (None if ray.get_gpu_ids() else "cpu")
        self._captioner = Captioner.load(model, *others, device=device)
        self._column, self._details, self._settings = image_column, details, settings
        self._captioner.caption([], **settings)  # Or a wrong setting would fail image by image.

    def __call__(self, batch: Any) -> Any:
        """`batch` is in any of Ray's formats: a dict of arrays, a DataFrame or an Arrow table."""
        is_arrow = isinstance(batch, pa.Table)
        if self._column not in (present := batch.column_names if is_arrow else list(batch)):
            raise RaycapError(
                f"BatchCaptioner: the rows have no '{self._column}', only {', '.join(present)}. "
                "Name their column with image_column."
            )
        cells = batch[self._column].to_pylist() if is_arrow else batch[self._column]
        images, rows = list(map(image_of, cells)), []
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            rows += self._caption(images[start : start + _IMAGES_AT_ONCE])
        if not self._details and (errors := [row["error"] for row in rows if "error" in row]):
            say(f"Warning: {len(errors)} of {len(rows)} images have no caption: {errors[0]}.")
        names = list(COLUMNS) if self._details else ["caption"]
        added = {name: pa.array([row.get(name) for row in rows], COLUMNS[name]) for name in names}
        if is_arrow:
            return pa.table({name: batch[name] for name in present} | added)
        arrays = {k: np.fromiter(x.to_pylist(), object, len(rows)) for k, x in added.items()}
        if hasattr(batch, "assign"):
            return batch.assign(**arrays)
        return {name: _with_lists(column) for name, column in batch.items()} | arrays

    def _caption(self, images: Sequence[Any]) -> list[dict[str, Any]]:
        try:
            return list(map(asdict, self._captioner.caption(images, **self._settings)))
        except RaycapError as error:
            if len(images) == 1:
                return [{"error": str(error).removeprefix("images[0]: ").rstrip(".")}]
        # One bad image costs the others nothing.
        return [row for image in images for row in self._caption([image])]


def _with_lists(column: Any) -> Any:
    """Ray gives lists of texts as arrays of objects, and would pickle those if it got them back."""
    if not any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in column):
        return column
    cells = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in column)
    return np.fromiter(cells, object, len(column))
