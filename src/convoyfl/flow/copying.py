"""Copies of flow state within one process, made as a trip across the network would make them."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import dotted
from convoyfl.codec.walk import ATOMS, is_tensor_type, walk


def copy_state(values: Mapping[str, Any]) -> dict[str, Any]:
    """One deep copy of all the values, so links between them survive."""
    memo: dict[int, Any] = {}
    copied = {}
    for name, value in values.items():
        try:
            copied[name] = deep_copy(value, memo)
        except (TypeError, RuntimeError, NotImplementedError) as error:
            refused = Refused(
                value,
                f"is a {dotted(type(value))} that cannot be copied ({error}). Make it a private "
                "attribute, exclude it, or give it a name with a leading underscore.",
            )
            refused.within(values, [(name, value)], ".{}")
            raise refused from None
    return copied


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy`, with short cuts for what most states are made of."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is np.ndarray and not value.dtype.hasobject:
        memo[id(value)] = value.copy("K")
    elif kind is list and ATOMS.issuperset(map(type, value)):
        memo[id(value)] = value.copy()
    elif kind is dict:
        mapping = memo[id(value)] = {}
        for key, item in value.items():
            mapping[key if type(key) in ATOMS else deep_copy(key, memo)] = deep_copy(item, memo)
    else:
        # deepcopy refuses a tensor with a history, and gives a slice the whole storage behind it.
        for part in walk(value, enter=lambda part: id(part) not in memo):
            if is_tensor_type(type(part)) and id(part) not in memo and _is_plain_tensor(part):
                memo[id(part)] = part.detach().clone().requires_grad_(part.requires_grad)
        return copy.deepcopy(value, memo)
    return memo[id(value)]


def _is_plain_tensor(tensor: Any) -> bool:
    return dotted(type(tensor)) == "torch.Tensor" and not vars(tensor)
