"""A compiled module travels as the plain one and its settings. The receiver compiles it anew."""

from typing import Any

import torch

from convoyfl.codec.classes import dotted
from convoyfl.codec.grammar import Recipe

_BACKENDS = ("inductor", "eager", "aot_eager", "cudagraphs")


def recipe_for(value: Any) -> Recipe | None:
    """None also for a backend or an option that bytes may not ask for."""
    if dotted(type(value)) != "torch._dynamo.eval_frame.OptimizedModule":
        return None
    context = value.dynamo_ctx
    compiler = context.callback
    while inner := _wrapped_by(compiler):
        compiler = inner
    backend = getattr(compiler, "compiler_name", None)
    options = getattr(compiler, "config", {})  # a mode is a set of these
    if not _is_harmless(backend, options):
        return None
    hooks = {name: each for name, each in vars(value).items() if _is_about_hooks(name) and each}
    settings = backend, dict(options), compiler.dynamic, getattr(context, "fullgraph", False)
    return Recipe(make_compiled, (value._orig_mod, hooks, *settings), holds_objects=True)


def make_compiled(
    module: Any,
    hooks: dict[str, Any],
    backend: str,
    options: dict[str, Any],
    dynamic: bool | None,
    fullgraph: bool,
) -> Any:
    """Nothing is compiled until the module is first called."""
    if not isinstance(module, torch.nn.Module) or not all(map(_is_about_hooks, hooks)):
        raise TypeError("only a module can be compiled")
    if not _is_harmless(backend, options):
        raise ValueError("it asks for a compiler or an option that a state may not choose")
    wrapper = torch.compile(
        module, backend=backend, options=options or None, dynamic=dynamic, fullgraph=fullgraph
    )
    vars(wrapper).update(hooks)
    return wrapper


def _wrapped_by(compiler: Any) -> Any:
    """The attribute's name depends on torch's version."""
    names = "_torchdynamo_orig_backend", "_torchdynamo_orig_callable"
    return next((getattr(compiler, name) for name in names if hasattr(compiler, name)), None)


def _is_harmless(backend: object, options: dict[str, Any]) -> bool:
    """An option that is no number can name a program to run, such as the C++ compiler."""
    return backend in _BACKENDS and all(
        type(each) in (bool, int, float) for each in options.values()
    )


def _is_about_hooks(attribute: str) -> bool:
    return attribute.startswith("_") and "_hook" in attribute
