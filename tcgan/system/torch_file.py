"""Reading PyTorch's files without running code from them.

PyTorch does that only for its zip format. The one before it holds the standard Inception weights, and every
tensor in a StyleGAN2 pickle.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8
_STORAGE_TYPES = {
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

Builders = Mapping[tuple[str, str], Callable[..., Any]]  # what a pickle may call, by module and name

TENSOR_BUILDERS: Builders = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): lambda values, offset, size, stride, *_: Tensor.as_strided(
        values, size, stride, offset
    ),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
}


def allowed_builder(builders: Builders, module: str, name: str) -> Callable[..., Any]:
    if (builder := builders.get((module, name))) is None:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
    # Wrapped, so that a pickle cannot set attributes of the real thing.
    return lambda *arguments: builder(*arguments)


class _Unpickler(pickle.Unpickler):
    """Gives each storage as a flat tensor of zeros, since its values come later in the file."""

    def __init__(self, file: BinaryIO, most_bytes: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        self._bytes_left = most_bytes

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        return allowed_builder(TENSOR_BUILDERS, module, name)

    def persistent_load(self, record: Any) -> Tensor:
        match record:
            case ("storage", torch.dtype() as dtype, str(key), _, int(count), None) if count >= 0:
                if key not in self.storages:
                    self._bytes_left -= count * dtype.itemsize
                    if self._bytes_left < 0:
                        raise pickle.UnpicklingError("its tensors are larger than the file")
                    self.storages[key] = torch.zeros(count, dtype=dtype)
                return self.storages[key]
        raise pickle.UnpicklingError("it holds more than tensors")


def read_old_format(file: BinaryIO) -> Any:
    """Read five pickles, of which the fourth is the content and the fifth orders the storages that follow them."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if _Unpickler(file, 0).load() != _OLD_MAGIC:
        raise pickle.UnpicklingError("it is not a PyTorch file")
    _version, _system = (_Unpickler(file, 0).load() for _ in range(2))
    unpickler = _Unpickler(file, size)
    content = unpickler.load()
    keys = _Unpickler(file, 0).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("some of its tensors have no values")
    for values in map(unpickler.storages.__getitem__, keys):
        count = int.from_bytes(file.read(_COUNT_BYTES), "little")
        data = file.read(values.nbytes)
        if (count, len(data)) != (len(values), values.nbytes):
            raise pickle.UnpicklingError("it is cut short")
        values.view(torch.uint8).numpy().data[:] = data
    return content


def read_torch_file(path: Path) -> Any:
    """The tensors and plain containers that `torch.save` wrote, on the CPU."""
    with path.open("rb") as file:
        if file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
            return torch.load(path, "cpu", weights_only=True)
        return read_old_format(file)
