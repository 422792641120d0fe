"""Tensors in a copy that stays on its machine: views stay views, and gradients are kept."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convoyfl.codec.grammar import Recipe
from convoyfl.codec.refusal import Refused
from convoyfl.errors import StorageError
from convoyfl.frameworks.torch import recipes


def recipe_for(value: Any) -> Recipe | None:
    if type(value) is torch.UntypedStorage:
        return Recipe(make_storage, (recipes.raw_bytes(as_tensor(value)), str(value.device)))
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if has_live_graph(value):
        raise Refused(value, "is a tensor with a live autograd graph, which cannot be saved.")
    if value.layout is not torch.strided or value.is_quantized or value.is_meta or value.is_nested:
        return None
    if value.is_conj() or value.is_neg():
        return None
    view = (
        value.untyped_storage(),
        value.dtype,
        value.storage_offset(),
        [*value.shape],
        value.stride(),
    )
    flags = value.requires_grad, type(value) is torch.nn.Parameter
    grad = value.grad if value.is_leaf else None
    registers = value._backward_hooks, value._post_accumulate_grad_hooks
    hooks = None
    if value.is_leaf and any(registers):
        hooks = [list((each or {}).values()) for each in registers]
    return Recipe(make_view, (*view, grad, hooks, *flags), vars(value) or None)


def as_tensor(storage: Any) -> Any:
    """All of a storage, as a tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def has_live_graph(tensor: Any) -> bool:
    """Whether `backward` could still be called: it frees the graph's saved tensors when it is."""
    found = [tensor.grad_fn] if tensor.grad_fn else []
    seen: set[Any] = set()
    for function in found:  # which grows on the way
        for name in dir(function):
            if name.startswith("_saved_"):
                try:
                    getattr(function, name)
                except RuntimeError:
                    return False
        following = {each for each, _ in function.next_functions if each} - seen
        seen |= following
        found += following
    return bool(found)


def make_kept_loss(number: Any) -> Any:
    """A loss that was handed on without `.item()`. Its graph is missed only if it is used."""

    def refuse(gradient: Any) -> None:
        raise StorageError(
            "backward() reached a loss from before this node's worker was restarted. Its autograd "
            "graph could not be saved: call backward() in the round that makes the loss."
        )

    loss = number.requires_grad_().clone()
    loss.register_hook(refuse)
    return loss


def with_attributes(make: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    tensor = make(*arguments)
    vars(tensor).update(attributes)
    return tensor


def make_storage(raw: NDArray[np.uint8], device: str) -> Any:
    return recipes.from_bytes(raw, torch.uint8).to(recipes.nearest_device(device)).untyped_storage()


def make_view(
    storage: Any,
    dtype: Any,
    offset: int,
    shape: Any,
    stride: Any,
    grad: Any,
    hooks: Any,
    *flags: bool,
) -> Any:
    data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    tensor = recipes.as_leaf(data, *flags)
    tensor.grad = grad
    if hooks and tensor.requires_grad:
        for hook in hooks[0]:
            tensor.register_hook(hook)
        for hook in hooks[1]:
            tensor.register_post_accumulate_grad_hook(hook)
    return tensor
