"""Quantised modules, whose weights lie packed for one machine's kernels in objects of C++.

The weights travel unpacked, and the receiver packs them for its own kernels.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from convoyfl.codec.classes import dotted, has_base, loaded
from convoyfl.codec.grammar import Recipe
from convoyfl.recovery.kinds.objects import digest_of_pickle

# By name, since torch has announced that it will remove them.
_CONVOLUTION = "torch.ao.nn.quantized.modules.conv._ConvNd"
_FACTORY = "torch.ao.quantization.observer._PartialWrapper"
_OBSERVERS = (
    "torch.ao.quantization.observer.ObserverBase",
    "torch.ao.quantization.fake_quantize.FakeQuantizeBase",
)


def recipe_for(value: Any) -> Recipe | None:
    if type(value) is torch.ScriptObject:
        return _packed_recipe(value)
    if has_base(type(value), _CONVOLUTION):  # its own pickle lacks what any module needs to run
        attributes = {name: each for name, each in vars(value).items() if name != "_packed_params"}
        arguments = type(value), attributes, *value._weight_bias()
        return Recipe(make_convolution, arguments, holds_objects=True)
    if dotted(type(value)) == _FACTORY and _makes_observers(value.p.func):
        arguments = value.p.func, value.p.keywords, value.callable_args
        return Recipe(make_observer_factory, arguments, holds_objects=True)
    return None


def _packed_recipe(packed: Any) -> Recipe | None:
    match packed._type().qualified_name().removeprefix("__torch__.torch.classes."):
        case "quantized.LinearPackedParamsBase":
            return Recipe(make_packed_linear, tuple(packed.__getstate__()[0]))
        case "quantized.EmbeddingPackedParamsBase":
            return Recipe(
                make_packed_embedding, (torch.ops.quantized.embedding_bag_unpack(packed),)
            )
        case "rnn.CellParamsBase":
            form, biases, _, flags, weights = packed.__getstate__()[0]
            if form in ("quantized_dynamic", "quantized_fp16"):
                return Recipe(make_packed_cell, (weights, biases, any(flags)))
    return None


def make_packed_linear(weight: Any, bias: Any) -> Any:
    if weight.is_quantized:
        return torch.ops.quantized.linear_prepack(weight, bias)
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def make_packed_embedding(weight: Any) -> Any:
    return torch.ops.quantized.embedding_bag_prepack(weight)


def make_packed_cell(weights: list[Any], biases: list[Any], reduces_range: bool) -> Any:
    """One layer of a recurrent network. With half floats the biases lie in the weights."""
    if biases:
        make = torch.ops.quantized.make_quantized_cell_params_dynamic
        return make(*weights, *biases, reduces_range)
    return torch.ops.quantized.make_quantized_cell_params_fp16(*weights)


def make_convolution(kind: Any, attributes: dict[str, Any], weight: Any, bias: Any) -> Any:
    if not has_base(kind, _CONVOLUTION):
        raise TypeError("it is no quantised convolution")
    module = object.__new__(kind)
    vars(module).update(attributes)
    kind.set_weight_bias(module, weight, bias)
    return module


def make_observer_factory(make: Any, keywords: dict[str, Any], late: dict[str, Any]) -> Any:
    """What `with_args` returns, which a model holds while it is trained for quantisation."""
    if not _makes_observers(make):
        raise TypeError("it makes no observer")
    factory = loaded(_FACTORY)(functools.partial(make, **keywords))
    factory.callable_args = late
    return factory


def _makes_observers(make: Any) -> bool:
    return has_base(make, *_OBSERVERS) if isinstance(make, type) else has_base(type(make), _FACTORY)


def digests_in(state: Mapping[str, Any]) -> dict[str, str]:
    """A text for each quantised weight in a `state_dict()`, which is the same for equal ones."""
    return {
        f"{name} (quantised)": repr(digest_of_pickle(each))
        for name, each in state.items()
        if name.endswith("_packed_params")
        or type(each) is torch.ScriptObject
        or (isinstance(each, torch.Tensor) and each.is_quantized)
    }
