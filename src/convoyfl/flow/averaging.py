"""Federated averaging of arrays, tensors, their containers and torch modules."""

import copy
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec import mapped
from convoyfl.codec.walk import has_base, is_tensor_type

_BLOCK = 1 << 15  # elements summed at a time: the wide sum then stays in the processor's cache
_BATCH_BYTES = 16 << 20  # of inputs in memory at once, so the number of inputs does not matter


def fedavg(models: Iterable[Any], weights: Iterable[float] | None = None) -> Any:
    """The weighted average of some models, as a new object of the same kind.

    A model is an array, a tensor, a torch module, or lists and dicts of those. Sums are made in
    double precision and each dtype is kept; integers are rounded. A tensor that is the same in
    all models comes out bit for bit as it went in. The inputs are left unchanged.

    Raises ValueError, naming the input and the tensor, if the models differ in keys or shapes or
    hold NaN or infinity, and if a weight is negative or they sum to zero.
    """
    inputs = list(models)
    if not inputs:
        raise ValueError("fedavg needs at least one model.")
    return _Average(_shares(weights, len(inputs))).of(inputs, "model")


def _shares(weights: Iterable[float] | None, count: int) -> list[float]:
    numbers = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(numbers) != count:
        raise ValueError(f"fedavg got {count} models but {len(numbers)} weights.")
    for index, weight in enumerate(numbers):
        if not 0 <= weight < math.inf:
            raise ValueError(f"The weight of input {index} is {weight}. Weights must be 0 or more.")
    total = math.fsum(numbers)
    if total == 0:
        raise ValueError("The weights sum to zero. At least one must be positive.")
    return [weight / total for weight in numbers]


class _Average:
    def __init__(self, shares: list[float]) -> None:
        self._shares = np.array(shares)
        self._done: dict[tuple[Any, ...], Any] = {}

    def of(self, values: list[Any], path: str) -> Any:
        first = values[0]
        family = _family(first)
        for index, value in enumerate(values):
            if type(value) is not type(first) and _family(value) != family:
                raise ValueError(
                    f"{path} is a {type(value).__name__} in input {index} but a "
                    f"{type(first).__name__} in input 0."
                )
        if family in ("array", "tensor"):
            # Tied weights are averaged once and stay tied.
            key = tuple(map(id if family == "array" else _tensor_identity, values))
            if key not in self._done:
                average = self._arrays if family == "array" else self._tensors
                self._done[key] = average(values, path), values
            return self._done[key][0]
        return getattr(self, f"_{family}")(values, path)

    def _mapping(self, values: list[Mapping[Any, Any]], path: str) -> Any:
        first = values[0]
        for index, value in enumerate(values):
            if value.keys() != first.keys():
                odd = next(key for key in (*first, *value) if (key in first) != (key in value))
                verb = "lacks" if odd in first else "has"
                raise ValueError(f"Input {index} {verb} {path}[{odd!r}], unlike input 0.")
        result: Any = copy.copy(first) if isinstance(first, dict) else {}
        for key in first:
            result[key] = self.of([value[key] for value in values], f"{path}[{key!r}]")
        return result

    def _sequence(self, values: list[Sequence[Any]], path: str) -> Any:
        first = values[0]
        for index, value in enumerate(values):
            if len(value) != len(first):
                raise ValueError(
                    f"{path} has {len(value)} items in input {index} but {len(first)} in input 0."
                )
        columns = enumerate(zip(*values, strict=True))
        items = [self.of(list(column), f"{path}[{index}]") for index, column in columns]
        kind: Any = type(first)
        return getattr(kind, "_make", kind)(items)

    def _module(self, modules: list[Any], path: str) -> Any:
        states = [module.state_dict(keep_vars=True) for module in modules]
        states = [{k: v for k, v in each.items() if is_tensor_type(type(v))} for each in states]
        averages = self._mapping(list(states), path)
        # With these in its memo, deepcopy builds the module around the averages and copies no more.
        memo: dict[int, Any] = {}
        for name, tensor in states[0].items():
            is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
            average = averages[name]
            if id(tensor) not in memo:
                memo[id(tensor)] = (
                    type(tensor)(average, tensor.requires_grad) if is_parameter else average
                )
        return copy.deepcopy(modules[0], memo)

    def _number(self, values: list[Any], path: str) -> Any:
        # Not rounded: a plain list of coefficients may well start with whole numbers.
        arrays = [np.array(value, np.float64) for value in values]
        average = self._arrays(arrays, path).item()
        return values[0] if average == values[0] else average

    def _other(self, values: list[Any], path: str) -> Any:
        first = values[0]
        if first is None or isinstance(first, str | bytes):
            for index, value in enumerate(values):
                if value != first:
                    raise ValueError(f"{path} is no number, and differs in inputs 0 and {index}.")
            return first
        raise TypeError(
            f"fedavg cannot average {path}, a {type(first).__name__}. Give it arrays, tensors, "
            "torch modules, or lists or dicts of those."
        )

    def _tensors(self, tensors: list[Any], path: str) -> Any:
        torch = sys.modules["torch"]
        first = tensors[0].detach()
        _check_alike(tensors, path)
        if first.dtype.is_floating_point and first.dtype not in (torch.float32, torch.float64):
            # NumPy lacks most narrow floats, so it sees their bits and torch converts each block.
            bits = torch.int16 if first.element_size() == 2 else torch.int8

            def widen(block: NDArray[Any]) -> Any:
                return torch.from_numpy(block).view(first.dtype).double().numpy()

            def narrow(block: NDArray[Any]) -> Any:
                return torch.from_numpy(block).to(first.dtype).view(bits).numpy()

            arrays = [tensor.detach().cpu().view(bits).numpy() for tensor in tensors]
            average = torch.from_numpy(self._blend(arrays, path, widen, narrow)).view(first.dtype)
        else:
            arrays = [tensor.numpy(force=True) for tensor in tensors]
            average = torch.from_numpy(self._blend(arrays, path))
        if not first.is_contiguous():
            average = torch.empty_like(first, device="cpu").copy_(average)
        return average.to(first.device)

    def _arrays(self, arrays: list[Any], path: str) -> Any:
        _check_alike(arrays, path)
        if arrays[0].dtype.kind not in "biufc":
            raise TypeError(f"fedavg cannot average {path}, whose dtype is {arrays[0].dtype}.")
        average = self._blend([np.asarray(array) for array in arrays], path)
        return average[()] if isinstance(arrays[0], np.generic) else average

    def _blend(
        self, arrays: list[NDArray[Any]], path: str, widen: Any = None, narrow: Any = None
    ) -> NDArray[Any]:
        first = arrays[0]
        flats = [array.reshape(-1) for array in arrays]
        rounds = first.dtype.kind in "biu" and narrow is None
        wide = np.result_type(first.dtype, np.float64)
        result = np.empty(first.size, first.dtype)
        identical = _identical(flats)
        shares = np.ones(1) if identical else self._shares
        span = max(_BATCH_BYTES // (len(flats) * first.itemsize) // _BLOCK, 1) * _BLOCK
        for start in range(0, first.size, _BLOCK):
            blocks = [flat[start : start + _BLOCK] for flat in flats[: len(shares)]]
            numbers = [widen(block) for block in blocks] if widen else blocks
            total = _weighted_sum(numbers, shares, wide)
            if not np.isfinite(total).all():
                _blame(numbers, path)
            if identical:
                total = blocks[0]
            elif narrow or rounds:
                total = narrow(total) if narrow else np.rint(total)
            result[start : start + _BLOCK] = total
            stop = start + _BLOCK
            if stop % span == 0 or stop >= first.size:
                for flat in flats:
                    mapped.release(flat[(stop - 1) // span * span : stop])
        return result.reshape(first.shape)


def _weighted_sum(blocks: list[NDArray[Any]], shares: NDArray[Any], wide: Any) -> NDArray[Any]:
    """Sums in input order without BLAS, so the bits do not depend on the machine."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = np.zeros(len(blocks[0]), wide)
        rows = max(_BLOCK // max(len(total), 1), 1)
        for start in range(0, len(blocks), rows):
            terms = np.array(blocks[start : start + rows], wide)
            terms *= shares[start : start + rows, None]
            total += terms[0] if len(terms) == 1 else terms.sum(axis=0)
        return total


def _identical(flats: list[NDArray[Any]]) -> bool:
    first = flats[0]
    head = first[:16].tobytes()
    if any(flat[:16].tobytes() != head for flat in flats):
        return False
    source = mapped.origin(first)
    for flat in flats[1:]:
        if source and mapped.origin(flat) == source:
            continue
        steps = range(0, first.size, _BLOCK)
        same = all(flat[i : i + _BLOCK].tobytes() == first[i : i + _BLOCK].tobytes() for i in steps)
        mapped.release(flat)
        if not same:
            return False
    return True


def _blame(blocks: list[NDArray[Any]], path: str) -> None:
    for index, block in enumerate(blocks):
        if not np.isfinite(block).all():
            what = "NaN" if np.isnan(block).any() else "infinity"
            raise ValueError(f"{path} holds {what} in input {index}, so it cannot be averaged.")
    raise ValueError(f"The average of {path} overflows.")


def _check_alike(values: list[Any], path: str) -> None:
    first = values[0]
    for index, value in enumerate(values):
        if value.shape != first.shape or value.dtype != first.dtype:
            raise ValueError(
                f"{path} has shape {tuple(value.shape)} and dtype {value.dtype} in input {index}, "
                f"but {tuple(first.shape)} and {first.dtype} in input 0."
            )


def _tensor_identity(tensor: Any) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _family(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return "array"
    if is_tensor_type(type(value)):
        return "tensor"
    if isinstance(value, Mapping):
        return "mapping"
    if isinstance(value, list | tuple):
        return "sequence"
    if isinstance(value, Real):
        return "number"
    return "module" if has_base(type(value), "torch.nn.modules.module.Module") else "other"
