"""Reading the format in which stanza publishes its models, without running any code from them.

It is torch's format from before version 1.6. Recent torch reads it only with `weights_only=False`,
which would let a downloaded file run anything.
"""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def _view(storage: torch.Tensor, offset: int, size: Any, stride: Any, *_: Any) -> torch.Tensor:
    return storage.as_strided(size, stride, offset)


_GLOBALS: dict[str, Any] = {f"torch.{name}": dtype for name, dtype in _STORAGES.items()} | {
    "__builtin__.set": set,
    "_codecs.encode": str.encode,  # How bytes are pickled.
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": _view,
}


class _DataUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, torch.Tensor]) -> None:
        super().__init__(file)
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if (wanted := f"{module}.{name}") not in _GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {wanted}, which is not plain data")
        return _GLOBALS[wanted]

    def persistent_load(self, saved: Any) -> torch.Tensor:
        _, dtype, key, _, count, _ = saved
        if key not in self.storages:
            self.storages[key] = torch.empty(count, dtype=dtype)
        return self.storages[key]


def read_legacy_checkpoint(path: Path) -> Any:
    """Five pickles, and then each storage as a count of elements and their bytes."""
    storages: dict[str, torch.Tensor] = {}
    with path.open("rb") as file:
        parts = (_DataUnpickler(file, storages).load() for _ in range(5))
        if next(parts) != _MAGIC:
            raise pickle.UnpicklingError("it is no file of torch")
        _version, _system, content, keys = parts
        for key in keys:
            storage = storages.pop(key)
            count = int.from_bytes(file.read(8), "little")
            target = storage.view(torch.uint8).numpy().data
            if count != storage.numel() or file.readinto(target) != storage.nbytes:
                raise pickle.UnpicklingError("it is cut short")
    if storages:
        raise pickle.UnpicklingError("it lacks some of its tensors")
    return content


def copy_as_zip(source: Path, target: Path) -> None:
    """`target` is in the format that torch loads safely."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if zipfile.is_zipfile(source):
        target.symlink_to(source.absolute())
    else:
        torch.save(read_legacy_checkpoint(source), target)
