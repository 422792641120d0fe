"""Gathers what must travel with a flow: for a federation, or for Ray's actors."""

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from convoyfl import limits
from convoyfl.bundle import values
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.bundle.notebook import Notebook
from convoyfl.bundle.requirements import requirement_for
from convoyfl.bundle.sources import Sources, is_interactive
from convoyfl.bundle.uses import FlowCode, Uses
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import Bundle, Module, encode
from convoyfl.text import size


def whole_flow(
    flow: FlowCode,
    finder: ModuleFinder,
    *,
    in_state: Collection[object],
    notebook_path: Path | None,
    requirements: list[str],
    trusted_types: list[str],
) -> Bundle:
    """All the code that a node needs to import the flow and to decode its state.

    `in_state` has the classes and functions that the flow's attributes name. Raises `FlowError`,
    with the name and a cure, if a node would lack something that cannot be sent.
    """
    flow_class = flow.flow_class
    notebook = Notebook.read(notebook_path) if notebook_path else None
    _check_importable(flow_class)
    uses = Uses(flow, finder.is_own)
    uses.follow(in_state)

    sources = Sources(flow, finder, uses, notebook)
    sources.add(flow_class.__module__, certain=True)
    if notebook and is_interactive("__main__"):
        notebook.check_saved(uses.functions_of("__main__"))
    for definition in [flow_class, *in_state]:
        _add_definition(sources, definition)

    outside = values.outside_values(sources, uses)
    bundle = Bundle(
        modules=sources.modules(),
        main=sources.name_on_nodes(flow_class.__module__) or flow_class.__module__,
        flow_class=flow_class.__qualname__,
        imports=sorted(sources.installed_imports),
        needs={package: requirement_for(package) for package in sorted(sources.needed_packages)},
        requirements=[*(notebook.requirements if notebook else []), *requirements],
        trusted_types=trusted_types,
        values=outside.expressions,
        numbers=outside.numbers,
    )
    if (total := len(encode(bundle))) > limits.SOURCE_BYTES:
        raise FlowError(
            f"The flow's source and globals come to {size(total)}, and the limit is 16 MiB. "
            "Keep data in private attributes or flow attributes."
        )
    return bundle


@dataclass(frozen=True)
class OwnModules:
    """Some of the user's modules, with their outside values as `Bundle.values` has them."""

    modules: list[Module]
    values: dict[str, str]


def own_modules(
    flow: FlowCode, finder: ModuleFinder, names: Iterable[str], code: Iterable[object]
) -> OwnModules:
    """These modules and those that they import, for a process that gets `__main__` another way.

    `code` has the classes and functions that will run there besides the steps. Raises `FlowError`
    for an outside value that cannot be sent, as `whole_flow` does.
    """
    uses = Uses(flow, finder.is_own)
    uses.follow(code)
    sources = Sources(flow, finder, uses, notebook=None)
    for name in names:
        sources.add(name, certain=False)
    return OwnModules(sources.modules(), values.outside_values(sources, uses).expressions)


def _check_importable(flow_class: type) -> None:
    if "<locals>" in flow_class.__qualname__:
        raise FlowError(
            f"{flow_class.__name__} is defined inside a function, where other nodes cannot "
            "find it. Move the class to the top level of its file."
        )
    if flow_class.__module__ not in sys.modules:
        raise FlowError(
            f"The module {flow_class.__module__}, which defines the flow, is not in sys.modules, "
            "so its source cannot be found. Import it in the ordinary way, or put it there."
        )


def _add_definition(sources: Sources, definition: object) -> None:
    """Add the module of a class or function, whose kept part must define it."""
    module = getattr(definition, "__module__", None) or "builtins"
    name = getattr(definition, "__qualname__", "").partition(".")[0]
    sources.add(module, certain=True)
    if module in sources.top_levels and not sources.top_levels[module].binds(name):
        raise values.unavailable(sources, module, name, definition)
