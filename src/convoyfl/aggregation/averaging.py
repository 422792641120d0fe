"""Federated averaging of arrays, tensors, their containers and torch modules."""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convoyfl.aggregation.blame import BadModel, is_same_memory, with_site_names
from convoyfl.aggregation.sums import Bits, Blender, RunningSum
from convoyfl.codec.copying import deep_copy
from convoyfl.codec.walk import has_base, is_tensor_type

Blend = Callable[[list[NDArray[Any]], str, Bits | None], NDArray[Any]]


def fedavg(models: Iterable[Any], weights: Iterable[float] | None = None) -> Any:
    """The weighted average of some models, as a new object of the same kind.

    A model is an array, a tensor, a torch module, or lists and dicts of those. Sums are made in
    double precision and each dtype is kept; integers are rounded. A tensor that is the same in
    all models comes out bit for bit as it went in. The inputs are left unchanged. Models that
    come from a generator are added up one at a time, and only the first is kept.

    Raises ValueError, naming the input and the tensor, if the models differ in keys or shapes or
    hold NaN or infinity, and if a weight is negative or they sum to zero. In a join, an input
    that can be traced to a site is named by that site, and any other by its position.
    """
    for name, given in ("models", models), ("weights", weights):
        if isinstance(given, Mapping | set | frozenset):
            raise TypeError(
                f"fedavg takes {name} as a list, in the order of the inputs, and not as a "
                f"{type(given).__name__}."
            )
    given_weights = [] if weights is None else list(weights)
    try:
        shares = None if weights is None else _shares(given_weights)
    except BadModel as fault:
        at_hand = itertools.islice(models, len(given_weights))
        raise with_site_names(fault, dict(enumerate(at_hand)), given_weights) from None
    if isinstance(models, Iterator):
        return _Stream(shares).average(models)
    inputs = list(models)
    _check_count(len(inputs), shares)
    with closing(Blender(shares or _shares([1] * len(inputs)))) as blend:
        small = _all_at_once(inputs, blend)
        try:
            return _Average(blend).of(inputs, "model") if small is None else small
        except BadModel as fault:
            raise with_site_names(fault, dict(enumerate(inputs))) from None


def _all_at_once(models: list[Any], blend: Blender) -> Any:
    """For a plain list or dict of small arrays, whose calls would cost more than their sums.

    None leaves any other model, and any fault, to the walk.
    """
    first, kind = models[0], type(models[0])
    if kind not in (list, dict) or any(type(model) is not kind for model in models):
        return None
    if kind is dict and any(list(model) != list(first) for model in models):
        return None
    rows = [list(model.values()) for model in models] if kind is dict else models
    arrays = [array for row in rows for array in row]
    if set(map(type, arrays)) != {np.ndarray} or len(set(map(id, rows[0]))) < len(first):
        return None
    shapes = [array.shape for array in rows[0]]
    is_alike = all([array.shape for array in row] == shapes for row in rows)
    averages = blend.many(arrays, shapes) if is_alike else None
    return dict(zip(first, averages, strict=True)) if averages and kind is dict else averages


def _shares(weights: Iterable[float]) -> list[float]:
    numbers = []
    for index, weight in enumerate(weights):
        if not hasattr(weight, "__float__"):
            raise BadModel("The weight of ", index, f" is a {type(weight).__name__}, not a number.")
        numbers.append(weight := float(weight))
        if not 0 <= weight < math.inf:
            raise BadModel("The weight of ", index, f" is {weight}. Weights must be 0 or more.")
    total = math.fsum(numbers)
    if numbers and total == 0:
        raise ValueError("The weights sum to zero. At least one must be positive.")
    # Scaled by a power of two, which is exact: with thirds, the mean of 3, 4 and 5 would not be 4.
    return [math.ldexp(weight, -math.frexp(total)[1]) for weight in numbers]


def _check_count(models: int, weights: list[float] | None) -> None:
    if not models:
        raise ValueError("fedavg needs at least one model.")
    if weights is not None and len(weights) != models:
        raise ValueError(f"fedavg got {models} models but {len(weights)} weights.")


class _Average:
    """Walks models side by side, and builds the same structure around their blended arrays."""

    def __init__(self, blend: Blend) -> None:
        self._blend = blend
        self._done: dict[Any, Any] = {}
        self._skipped = 0  # inputs between the first and the rest, which messages must count

    def of(self, values: list[Any], path: str) -> Any:
        first = values[0]
        family = _family(first)
        for index, value in enumerate(values, self._skipped):
            if type(value) is not type(first) and _family(value) != family:
                raise _unlike(
                    f"{path} is a {type(value).__name__}", index, f"a {type(first).__name__}"
                )
        if family in ("array", "tensor"):
            # Tied weights are averaged once and stay tied.
            key = self._tie(values, path)
            if key not in self._done:
                average = self._arrays if family == "array" else self._tensors
                self._done[key] = average(values, path), values
            return self._done[key][0]
        return getattr(self, f"_{family}")(values, path)

    def _tie(self, values: list[Any], path: str) -> Any:
        return tuple(map(_identity, values))

    def _mapping(self, values: list[Mapping[Any, Any]], path: str) -> Any:
        first = values[0]
        for index, value in enumerate(values, self._skipped):
            if value.keys() != first.keys():
                odd = next(key for key in (*first, *value) if (key in first) != (key in value))
                verb = "lacks" if odd in first else "has"
                raise BadModel(index, f" {verb} {path}[{odd!r}], unlike ", 0, ".")
        result: Any = copy.copy(first) if isinstance(first, dict) else {}
        for key in first:
            result[key] = self.of([value[key] for value in values], f"{path}[{key!r}]")
        return result

    def _sequence(self, values: list[Sequence[Any]], path: str) -> Any:
        first = values[0]
        for index, value in enumerate(values, self._skipped):
            if len(value) != len(first):
                raise _unlike(f"{path} has {len(value)} items", index, str(len(first)))
        columns = enumerate(zip(*values, strict=True))
        items = [self.of(list(column), f"{path}[{index}]") for index, column in columns]
        kind: Any = type(first)
        return getattr(kind, "_make", kind)(items)

    def _module(self, modules: list[Any], path: str) -> Any:
        states = [module.state_dict(keep_vars=True) for module in modules]
        states = [{k: v for k, v in each.items() if is_tensor_type(type(v))} for each in states]
        averages = self._mapping(list(states), path)
        # With these in its memo, the copy is built around the averages.
        memo: dict[int, Any] = {}
        for name, tensor in states[0].items():
            is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
            average = averages[name]
            if id(tensor) not in memo:
                memo[id(tensor)] = (
                    type(tensor)(average, tensor.requires_grad) if is_parameter else average
                )
        return deep_copy(modules[0], memo)

    def _number(self, values: list[Any], path: str) -> Any:
        # Not rounded: a plain list of coefficients may well start with whole numbers.
        arrays = [np.array(value, np.float64) for value in values]
        average = self._arrays(arrays, path).item()
        return values[0] if average == values[0] else average

    def _other(self, values: list[Any], path: str) -> Any:
        first = values[0]
        if first is None or isinstance(first, str | bytes):
            for index, value in enumerate(values, self._skipped):
                if value != first:
                    raise BadModel(f"{path} is no number, and differs in ", 0, " and ", index, ".")
            return first
        raise TypeError(
            f"fedavg cannot average {path}, a {type(first).__name__}. Give it arrays, tensors, "
            "torch modules, or lists or dicts of those."
        )

    def _tensors(self, tensors: list[Any], path: str) -> Any:
        torch = sys.modules["torch"]
        first = tensors[0].detach()
        self._check_alike(tensors, path)
        if first.dtype.is_floating_point and first.dtype not in (torch.float32, torch.float64):
            # NumPy lacks most narrow floats, so it sees their bits and torch converts each block.
            bits = torch.int16 if first.element_size() == 2 else torch.int8

            def widen(block: NDArray[Any]) -> Any:
                return torch.from_numpy(block).view(first.dtype).double().numpy()

            def narrow(block: NDArray[Any]) -> Any:
                return torch.from_numpy(block).to(first.dtype).view(bits).numpy()

            arrays = [tensor.detach().cpu().view(bits).numpy() for tensor in tensors]
            average = torch.from_numpy(self._blend(arrays, path, Bits(widen, narrow))).view(
                first.dtype
            )
        else:
            arrays = [tensor.numpy(force=True) for tensor in tensors]
            average = torch.from_numpy(self._blend(arrays, path, None))
        if average.stride() != first.stride():
            average = torch.empty_like(first, device="cpu").copy_(average)
        return average.to(first.device)

    def _arrays(self, arrays: list[Any], path: str) -> Any:
        self._check_alike(arrays, path)
        if arrays[0].dtype.kind not in "biufc":
            raise TypeError(f"fedavg cannot average {path}, whose dtype is {arrays[0].dtype}.")
        if any(hasattr(array, "mask") and array.mask.any() for array in arrays):
            raise ValueError(f"{path} has masked values. Choose what they count as, with filled().")
        average = self._blend([np.asarray(array) for array in arrays], path, None)
        return average[()] if isinstance(arrays[0], np.generic) else average

    def _check_alike(self, values: list[Any], path: str) -> None:
        first = values[0]
        for index, value in enumerate(values, self._skipped):
            if value.shape != first.shape or value.dtype != first.dtype:
                odd = f"{path} has shape {tuple(value.shape)} and dtype {value.dtype}"
                raise _unlike(odd, index, f"{tuple(first.shape)} and {first.dtype}")


class _Stream(_Average):
    """Takes models one at a time. Each is walked beside the first, which gives the structure."""

    def __init__(self, weights: list[float] | None) -> None:
        super().__init__(self._add)
        self._weights = weights
        self._sums: dict[str, RunningSum] = {}
        self._ties: dict[str, list[str]] = {}  # for each input, the first path with that tensor
        self._paths: dict[Any, str] = {}
        self._count = 0
        self._finished = False

    def average(self, models: Iterator[Any]) -> Any:
        first = None
        for model in models:
            if self._weights is None or self._count < len(self._weights):
                first = first if self._count else model
                self._skipped, self._paths = self._count - 1, {}
                try:
                    self.of([first, model], "model")
                except BadModel as fault:
                    # One object that is filled again and again is no longer any one site's.
                    is_refilled = self._count > 0 and is_same_memory(first, model)
                    at_hand = {} if is_refilled else {0: first, self._count: model}
                    raise with_site_names(fault, at_hand) from None
                self._done.clear()
            self._count += 1
        _check_count(self._count, self._weights)
        self._blend, self._finished = self._finish, True
        return self.of([first], "model")

    def _tie(self, values: list[Any], path: str) -> Any:
        if self._finished:
            return tuple(self._ties[path])
        self._ties.setdefault(path, []).append(self._paths.setdefault(_identity(values[1]), path))
        return path

    def _add(self, arrays: list[NDArray[Any]], path: str, bits: Bits | None) -> NDArray[Any]:
        if path not in self._sums:
            self._sums[path] = RunningSum(arrays[1], path, bits)
        weight = self._weights[self._count] if self._weights else 1.0
        self._sums[path].add(arrays[1], weight, self._count)
        return arrays[0]

    def _finish(self, arrays: list[NDArray[Any]], path: str, bits: Bits | None) -> NDArray[Any]:
        return self._sums.pop(path).finish()


def _unlike(odd: str, index: int, usual: str) -> BadModel:
    return BadModel(f"{odd} in ", index, f", but {usual} in ", 0, ".")


def _identity(value: Any) -> Any:
    if type(value) is np.ndarray or not is_tensor_type(type(value)):
        return id(value)
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()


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
