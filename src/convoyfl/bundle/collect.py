"""Gathers what must travel with a flow: for a federation, or for Ray's actors."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from convoyfl import limits
from convoyfl.bundle import files, kernel, unsent, values
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.bundle.notebook import Notebook, UnmarkedNotebook
from convoyfl.bundle.requirements import requirement_for
from convoyfl.bundle.sources import Sources, is_interactive
from convoyfl.bundle.uses import FlowCode, Uses
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import Bundle, File, Module, encode
from convoyfl.text import size

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Modules = str | ModuleType | Iterable[str | ModuleType]


@dataclass(frozen=True)
class Extras:
    """What the user sends besides all that the flow imports: a runtime's `files` and `modules`."""

    files: Sequence[str] = ()
    modules: Sequence[str] = ()

    @classmethod
    def parse(cls, files: Paths, modules: Modules) -> "Extras":
        """One name stands for a list of one. Raises `TypeError` for what is no path or module."""
        paths = [files] if isinstance(files, str | os.PathLike) else list(files)
        given = [modules] if isinstance(modules, str | ModuleType) else list(modules)
        names = [each.__name__ if isinstance(each, ModuleType) else each for each in given]
        for path in paths:
            if not isinstance(path, str | os.PathLike) or not os.fspath(path):
                raise TypeError(f'files must be paths, as in files=["labels.json"], not {path!r}.')
        for name in names:
            is_dotted = isinstance(name, str) and all(map(str.isidentifier, name.split(".")))
            if not is_dotted or name.endswith(".py"):
                raise TypeError(
                    "modules must be the names by which they are imported, as in "
                    f'modules=["study.models"], not {name!r}.'
                )
        return cls([os.fspath(each) for each in paths], names)


NO_EXTRAS = Extras()


def whole_flow(
    flow: FlowCode,
    finder: ModuleFinder,
    *,
    in_state: Collection[object],
    notebook_path: Path | None,
    requirements: list[str],
    trusted_types: list[str],
    extras: Extras = NO_EXTRAS,
    notify: Callable[[str], None] = lambda notice: None,
) -> Bundle:
    """All the code that a node needs to import the flow and to decode its state.

    `in_state` has the classes and functions that the flow's attributes name. `notify` is told of
    each file or module that the source names and that stays behind. Raises `FlowError`, with the
    name and a cure, if a node would lack something that cannot be sent.
    """
    flow_class = flow.flow_class
    notebook = _marked_notebook(notebook_path) if notebook_path else None
    _check_importable(flow_class)
    uses = Uses(flow, finder.is_own)
    uses.follow(in_state)
    named = _named_modules(extras.modules, finder)
    uses.widen(named)

    sources = Sources(flow, finder, uses, notebook, named)
    sources.add(flow_class.__module__, certain=True)
    if notebook and is_interactive("__main__"):
        notebook.check_saved(uses.functions_of("__main__", only_direct=True))
    for definition in [flow_class, *in_state]:
        _add_definition(sources, definition)
    for name in named:
        sources.add(name, certain=name in extras.modules)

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
        files=files.read(extras.files, sources.roots()),
        generators=outside.generators,
    )
    if (total := len(encode(bundle))) > limits.SOURCE_BYTES:
        raise FlowError(
            f"The flow's source, globals and files come to {size(total)}, and the limit is "
            "16 MiB. Keep data in private attributes or flow attributes."
        )
    for notice in unsent.notices(bundle, sources, finder):
        notify(notice)
    return bundle


@dataclass(frozen=True)
class OwnModules:
    """Some of the user's modules, with their outside values as `Bundle.values` has them."""

    modules: list[Module]
    values: dict[str, str]
    files: list[File] = field(default_factory=list)


def own_modules(
    flow: FlowCode,
    finder: ModuleFinder,
    names: Iterable[str],
    code: Iterable[object],
    extras: Extras = NO_EXTRAS,
) -> OwnModules:
    """These modules and those that they import, for a process that gets `__main__` another way.

    `code` has the classes and functions that will run there besides the steps. Raises `FlowError`
    for an outside value that cannot be sent, as `whole_flow` does.
    """
    uses = Uses(flow, finder.is_own)
    uses.follow(code)
    named = _named_modules(extras.modules, finder)
    uses.widen(named)
    sources = Sources(flow, finder, uses, None, named)
    for name in [*names, *named]:
        sources.add(name, certain=False)
    outside = values.outside_values(sources, uses).expressions
    return OwnModules(sources.modules(), outside, files.read(extras.files, sources.roots()))


def _marked_notebook(path: Path) -> Notebook | None:
    """None for one without marks, if the kernel can say what to send."""
    try:
        return Notebook.read(path)
    except UnmarkedNotebook:
        if kernel.is_running():
            return None
        raise


def _named_modules(names: Iterable[str], finder: ModuleFinder) -> list[str]:
    """The modules that `modules=` names, and all those in the packages among them."""
    found = []
    for name in names:
        if finder.spec(name) is None:
            raise FlowError(
                f"modules= names {name!r}, but there is no such module. Give the name by which "
                "this process could import it."
            )
        package = finder.spec(name.partition(".")[0])
        folders = getattr(package, "submodule_search_locations", None) or []
        is_compiled = any(any(Path(each).rglob(p)) for each in folders for p in ("*.so", "*.pyd"))
        if is_compiled or not finder.is_own(name):
            raise FlowError(
                f"modules= names {name!r}, which is part of Python or convoyfl, or has compiled "
                "code. Leave it out, and name a package that nodes lack in requirements=."
            )
        found += [name, *finder.submodules(name)]
    return found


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
