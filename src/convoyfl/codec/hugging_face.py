"""The parts of Transformers models that cannot travel as they are."""

import sys
from collections import OrderedDict
from typing import Any

_CAPTURING = "transformers.utils.output_capturing"
_INSTALLED = "_output_capturing_hooks_installed"


def portable(reduced: Any) -> Any:
    """Takes and returns what `__reduce__` gives."""
    if _CAPTURING not in sys.modules or isinstance(reduced, str) or len(reduced) < 3:
        return reduced
    if getattr(reduced[0], "__name__", "") == "_rebuild_kernel_func":  # it would import anything
        return (make_kernel_function, *reduced[1:])
    return _without_capture_hooks(reduced)


def is_kernel_function(value: Any) -> bool:
    """A function that Transformers has wrapped in a module, so that a kernel can replace it."""
    kind = type(value)
    return kind.__module__.startswith("transformers.") and kind.__qualname__.endswith(
        "<locals>.Func"
    )


def make_kernel_function(module: str, name: str) -> Any:
    found = vars(sys.modules[module])[name]
    if not is_kernel_function(found):
        raise TypeError(f"{name} is no kernel function")
    return type(found)()


def _without_capture_hooks(reduced: Any) -> Any:
    """Asking for hidden states hooks closures into a model. It hooks them in again when needed."""
    state = reduced[2]
    if type(state) is not dict or not (state.get("_forward_hooks") or _INSTALLED in state):
        return reduced
    hooks = state["_forward_hooks"].items()
    kept = OrderedDict(
        (k, hook) for k, hook in hooks if getattr(hook, "__module__", "") != _CAPTURING
    )
    state = {name: value for name, value in state.items() if name != _INSTALLED}
    return (*reduced[:2], state | {"_forward_hooks": kept}, *reduced[3:])
