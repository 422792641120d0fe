"""How tensors and generators travel: as their own elements, with no storage and no gradient."""

import functools
import math
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convoyfl.codec.grammar import Recipe
from convoyfl.codec.refusal import Refused

# The methods that give the two index tensors of each compressed sparse layout.
_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
# The quantised types that have several elements in a byte, and how many.
_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}


def recipe_for(value: Any) -> Recipe | None:
    if type(value) is torch.Generator:
        return Recipe(make_generator, (str(value.device), value.get_state()))
    if type(value) is functools.partial and _is_operation(value.func):
        return Recipe(make_partial, (value.func, value.args, value.keywords), holds_objects=True)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_nested:
        return None
    data = value.detach()
    flags = value.requires_grad, type(value) is torch.nn.Parameter
    if data.is_quantized:
        return _quantized_recipe(value, data)
    if data.is_mkldnn:
        raise Refused(value, "is a tensor in oneDNN's own layout. Send its to_dense().")
    state = vars(value) or None
    if data.layout is torch.sparse_coo:
        parts: Any = data._indices(), data._values(), data.is_coalesced()
        return Recipe(make_sparse, (data.layout, tuple(data.shape), parts, *flags), state)
    if data.layout in _COMPRESSED:
        parts = *(getattr(data, name)() for name in _COMPRESSED[data.layout]), data.values()
        return Recipe(make_sparse, (data.layout, tuple(data.shape), parts, *flags), state)
    # Sent in memory order, which keeps channels-last layouts and needs no copy for a transpose.
    order = None
    if not data.is_contiguous():
        order = sorted(range(data.dim()), key=lambda axis: -data.stride(axis))
        data = data.permute(order)
    raw = None if data.is_meta else raw_bytes(data)
    layout = data.dtype, list(data.shape), order, str(data.device)
    return Recipe(make_tensor, (raw, *layout, *flags), state)


def _quantized_recipe(value: Any, data: Any) -> Recipe:
    """All but the tensors are plain values and tuples, which format 1's survey does not count."""
    dtype = str(data.dtype).removeprefix("torch.")
    if dtype in _PER_BYTE and (data.storage_offset() or not data.is_contiguous()):
        raise Refused(
            value,
            f"is a view of a {dtype} tensor, whose elements torch cannot copy. Send the whole "
            "tensor.",
        )
    if data.qscheme() is torch.per_tensor_affine:
        scheme = data.q_scale(), data.q_zero_point(), None
    else:
        scales = data.q_per_channel_scales()
        scheme = scales, data.q_per_channel_zero_points(), data.q_per_channel_axis()
    form = dtype, tuple(data.shape), type(value) is torch.nn.Parameter, tuple(vars(value).items())
    return Recipe(make_quantized, (data.int_repr(), *scheme, *form))


def raw_bytes(data: Any) -> NDArray[np.uint8]:
    """The tensor's own elements, and nothing else of the storage behind it."""
    flat = data.resolve_conj().resolve_neg().cpu().contiguous()
    array: NDArray[np.uint8] = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return array


def from_bytes(raw: NDArray[np.uint8], dtype: Any) -> Any:
    """A flat tensor, which shares a large and aligned array's memory."""
    if type(raw) is not np.ndarray:
        raise TypeError("a tensor's bytes must be an array")
    if not raw.size:
        return torch.empty(0, dtype=dtype)
    flat = torch.from_numpy(raw)
    # Small tensors get a storage of torch's own, which is aligned and can be resized.
    return (flat.clone() if raw.size < 4096 or flat.data_ptr() % 64 else flat).view(dtype)


def nearest_device(name: str) -> Any:
    """The named device if this machine has it, else its first GPU, else the CPU."""
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return device
    counts = {
        kind: backend.device_count()
        for kind in dict.fromkeys((device.type, "cuda", "xpu", "mps"))
        if (backend := getattr(torch, kind, None)) and backend.is_available()
    }
    if (device.index or 0) < counts.get(device.type, 0):
        return device
    return torch.device(next(iter(counts)), 0) if counts else torch.device("cpu")


def as_leaf(data: Any, requires_grad: bool, is_parameter: bool) -> Any:
    """The parameter or plain tensor over this data. Recipes end in these two flags."""
    if is_parameter:
        return torch.nn.Parameter(data, requires_grad)
    return data.detach().requires_grad_(requires_grad)


def make_tensor(
    raw: NDArray[np.uint8] | None,
    dtype: Any,
    shape: list[int],
    order: list[int] | None,
    device: str,
    *flags: bool,
) -> Any:
    """`raw` is None for the meta device. `order` is that of the axes in memory, if permuted."""
    if raw is None:
        data = torch.empty(shape, dtype=dtype, device="meta")
    else:
        data = from_bytes(raw, dtype).reshape(shape)
        if device != "cpu":
            data = data.to(nearest_device(device))
    if order is not None:
        data = data.permute([order.index(axis) for axis in range(len(order))])
    return as_leaf(data, *flags)


def make_sparse(layout: Any, shape: tuple[int, ...], parts: Any, *flags: bool) -> Any:
    if layout is torch.sparse_coo:
        indices, values, coalesced = parts
        data = torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=True
        )
    else:
        data = torch.sparse_compressed_tensor(*parts, shape, layout=layout, check_invariants=True)
    return as_leaf(data, *flags)


def make_quantized(
    integers: Any,
    scale: Any,
    zero: Any,
    axis: int | None,
    dtype: str = "",
    shape: tuple[int, ...] = (),
    is_parameter: bool = False,
    attributes: tuple[tuple[str, Any], ...] = (),
) -> Any:
    """Format 1 stored only the first four arguments."""
    if dtype in _PER_BYTE:
        data = _several_to_a_byte(integers, scale, zero, axis, dtype, shape)
    elif axis is None:
        data = torch._make_per_tensor_quantized_tensor(integers, scale, zero)
    else:
        data = torch._make_per_channel_quantized_tensor(integers, scale, zero, axis)
    tensor = as_leaf(data, False, is_parameter)
    vars(tensor).update(attributes)
    return tensor


def _several_to_a_byte(
    packed: Any, scale: Any, zero: Any, axis: int | None, name: str, shape: tuple[int, ...]
) -> Any:
    """The integers of such a tensor are its bytes, which say nothing of its shape."""
    if packed.numel() != -(-math.prod(shape) // _PER_BYTE[name]):
        raise ValueError("a tensor's bytes do not fit its shape")
    dtype = getattr(torch, name)
    if axis is None:
        data = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, dtype=dtype)
    else:
        data = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero, axis=axis, dtype=dtype
        )
    memory = torch.empty(0, dtype=torch.uint8).set_(data.untyped_storage())
    memory.zero_()[: packed.numel()] = packed.flatten()
    return data


def make_partial(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Such as an activation with its options. The operation has been admitted as a value."""
    if not _is_operation(operation):
        raise TypeError("it is none of torch's operations")
    return functools.partial(operation, *arguments, **keywords)


def _is_operation(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and value.__module__ in ("torch", "torch._C._nn")


def make_generator(device: str, state: Any) -> Any:
    generator = torch.Generator(nearest_device(device))
    generator.set_state(state)
    return generator
