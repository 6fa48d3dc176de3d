"""Lookups and updates on CUDA tensors, in place and on PyTorch's current stream.

Whatever isn't plainly well formed is declined. The host's path then converts it, or says what is wrong.
"""

import sys
from dataclasses import dataclass
from typing import Any

from embank._arrays import Array, as_tensor_if_on_gpu, is_tensor
from embank._native import Handle


def _on_first_gpu(array: Array, floating: bool) -> Array | None:
    """A contiguous float32 or int64 tensor, which is the same memory if it was that already."""
    tensor = as_tensor_if_on_gpu(array)
    if not is_tensor(tensor) or not tensor.is_cuda or tensor.get_device() != 0:
        return None
    torch = sys.modules["torch"]
    wanted = torch.float32 if floating else torch.int64
    if tensor.dtype != wanted:
        if not (tensor.is_floating_point() if floating else tensor.dtype == torch.int32):
            return None
        tensor = tensor.to(wanted)
    return tensor.contiguous() if tensor.layout == torch.strided else None


@dataclass(slots=True)
class Batch:
    ids: Array
    offsets: Array | None
    pooling: str
    weights: Array | None
    #: Another library's allocator doesn't know that our stream still reads its arrays.
    borrowed: bool

    def _shape(self, handle: Handle) -> tuple[int, ...]:
        return (*(self.ids if self.offsets is None else self.offsets).shape, handle.dimension)

    def _run(self, call: Any, rows: Array, *options: object) -> None:
        stream = sys.modules["torch"].cuda.current_stream(0)
        ids = (self.ids.data_ptr(), self.ids.numel())
        offsets = None if self.offsets is None else (self.offsets.data_ptr(), self.offsets.numel())
        weights = None if self.weights is None else self.weights.data_ptr()
        call((ids, offsets, self.pooling, weights, rows.data_ptr(), stream.cuda_stream), *options)
        if self.borrowed:
            stream.synchronize()

    def lookup(self, handle: Handle, missing: str) -> Array:
        values = self.ids.new_empty(self._shape(handle), dtype=sys.modules["torch"].float32)
        self._run(handle.lookup_on_gpu, values, missing)
        return values

    def update(self, handle: Handle, gradients: Array, learning_rate: float | None, step: int | None) -> bool:
        """Tells whether it took the gradients."""
        rows = _on_first_gpu(gradients, floating=True)
        if rows is None or rows.shape != self._shape(handle):
            return False
        self.borrowed |= not is_tensor(gradients)
        self._run(handle.update_on_gpu, rows, learning_rate, step)
        return True


def batch(ids: Array, offsets: Array | None, pooling: str | None, weights: Array | None) -> Batch | None:
    id_tensor = _on_first_gpu(ids, floating=False)
    if id_tensor is None:
        return None
    if offsets is None:
        plain = pooling is None and weights is None
        return Batch(id_tensor, None, "sum", None, not is_tensor(ids)) if plain else None
    starts = _on_first_gpu(offsets, floating=False)
    factors = None if weights is None else _on_first_gpu(weights, floating=True)
    if starts is None or starts.dim() != 1 or id_tensor.dim() != 1:
        return None
    if weights is not None and (factors is None or factors.shape != id_tensor.shape):
        return None
    borrowed = not (is_tensor(ids) and is_tensor(offsets) and (weights is None or is_tensor(weights)))
    return Batch(id_tensor, starts, "sum" if pooling is None else pooling, factors, borrowed)
