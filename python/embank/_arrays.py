"""Turns callers' arrays into the contiguous int64 and float32 that the native module takes."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidArgument

Integers: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
#: A NumPy array, a PyTorch tensor or a list.
Array: TypeAlias = Any
#: DLPack's number for that kind of device.
_CUDA = 2


def is_tensor(array: Array) -> bool:
    # A program that hasn't imported PyTorch has no tensors, and mustn't pay for the import.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def as_tensor_if_on_gpu(array: Array) -> Array:
    """Shares another library's CUDA array with PyTorch, by DLPack. Anything else stays as it is."""
    if not is_tensor(array) and hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _CUDA:
        from torch.utils.dlpack import from_dlpack

        return from_dlpack(array)
    return array


def _to_numpy(name: str, array: Array) -> NDArray[Any]:
    if type(array) is np.ndarray:
        return array
    array = as_tensor_if_on_gpu(array)
    if is_tensor(array):
        # NumPy has no bfloat16.
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    try:
        return np.asarray(array)
    except ValueError as error:
        raise InvalidArgument(f"{name}: {error}") from None


def _plain(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    plain: NDArray[Any] = np.asarray(array, dtype=dtype, order="C")
    return plain if plain.flags.aligned else plain.copy()


def integers(name: str, array: Array) -> Integers:
    given = _to_numpy(name, array)
    if given.dtype != np.int64 and given.size > 0:
        if given.dtype.kind not in "iu":
            raise InvalidArgument(f"{name} must be integers within int64, not {given.dtype}")
        if given.max() > np.iinfo(np.int64).max:
            raise InvalidArgument(f"{name} has a number above int64; use .view('int64') to keep its bits")
    return _plain(given, np.int64)


def floats(name: str, array: Array) -> Floats:
    given = _to_numpy(name, array)
    if given.dtype.kind not in "fiu":
        raise InvalidArgument(f"{name} must be real numbers, not {given.dtype}")
    return _plain(given, np.float32)


def rows(name: str, array: Array, leading: tuple[int, ...], dimension: int) -> Floats:
    """One row for each element of an array of shape `leading`, as a matrix."""
    given, expected = floats(name, array), (*leading, dimension)
    if given.shape != expected and (given.size > 0 or 0 not in leading):
        raise InvalidArgument(f"{name} has shape {given.shape}, but must have {expected}")
    return given.reshape(-1, dimension)


def like(model: Array, result: Array) -> Array:
    """`result`, as a tensor on the same device if `model` is one."""
    if type(model) is np.ndarray or type(result) is not np.ndarray:
        return result
    model = as_tensor_if_on_gpu(model)
    return sys.modules["torch"].from_numpy(result).to(model.device) if is_tensor(model) else result
