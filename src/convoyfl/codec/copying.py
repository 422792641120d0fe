"""Copies of flow state within one process, which stand in for a trip across the network."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import dotted
from convoyfl.codec.walk import ATOMS, is_tensor_type, walk

_UNCOPYABLE = TypeError, RuntimeError, NotImplementedError


def copy_state(values: Mapping[str, Any]) -> dict[str, Any]:
    """One deep copy of all the values, so links between them survive."""
    memo: dict[int, Any] = {}
    copied = {}
    for name, value in values.items():
        try:
            copied[name] = deep_copy(value, memo)
        except _UNCOPYABLE as error:
            refused = Refused(
                value,
                f"is a {dotted(type(value))} that cannot be copied ({error}). Make it a private "
                "attribute, exclude it, or give it a name with a leading underscore.",
            )
            refused.within(values, [(name, value)], ".{}")
            raise refused from None
    return copied


def copy_for_join(values: Mapping[str, Any]) -> dict[str, Any]:
    """OpenFL's `single_process` copies nothing on the way back. Flows written for it count on
    gradients reaching the join, and on keeping a handle such as an open file at a site.
    """
    memo: dict[int, Any] = {}
    copied = {}
    for name, value in values.items():
        whole = len(memo)
        try:
            copied[name] = deep_copy(value, memo, gradients=True)
        except _UNCOPYABLE:
            copied[name] = value
            while len(memo) > whole:  # half-made copies
                memo.popitem()
    return copied


def deep_copy(value: Any, memo: dict[int, Any], gradients: bool = False) -> Any:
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
            key = key if type(key) in ATOMS else deep_copy(key, memo, gradients)
            mapping[key] = deep_copy(item, memo, gradients)
    else:
        parts = walk(value, enter=lambda part: id(part) not in memo)
        for tensor in [p for p in parts if is_tensor_type(type(p)) and id(p) not in memo]:
            # deepcopy refuses a tensor with a history, and gives a slice the whole storage.
            if _is_plain_tensor(tensor):
                memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            if gradients and tensor.is_leaf and tensor.grad is not None:
                copy.deepcopy(tensor, memo).grad = tensor.grad.detach().clone()
        return copy.deepcopy(value, memo)
    return memo[id(value)]


def _is_plain_tensor(tensor: Any) -> bool:
    return dotted(type(tensor)) == "torch.Tensor" and not vars(tensor)
