"""OmegaConf, and so Hydra's configurations.

A configuration travels as a description of its nodes, with their types and flags, and with
interpolations and missing values as they were written. A resolver, as in `${oc.env:HOME}`, is a
call that the reader would make on its own machine, so a configuration with one does not travel.
"""

import pathlib
import types
import typing
from collections.abc import Iterator
from typing import Any

from convoyfl.codec.adapter import Adapter
from convoyfl.codec.classes import dotted, has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common

_CONTAINERS = ("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig")
_BOXES = ("DictConfig", "ListConfig", "UnionNode")  # the nodes that hold others
_VALUES = ("Any", "String", "Path", "Integer", "Bytes", "Float", "Boolean", "Enum")
_NODES = (*_BOXES, *(f"{name}Node" for name in _VALUES))
_FLAGS = ("readonly", "struct", "allow_objects", "convert")
_HINTS = ("ref_type", "object_type", "key_type", "element_type")

# It only looks a key up. `oc.decode`, `oc.create` and `oc.dict` can make new calls out of texts.
_HARMLESS_RESOLVERS = {"oc.select"}

# Type hints that a state cannot name, by the names under which they are stored.
_SIMPLE_HINTS: dict[str, Any] = {"Any": Any, "Path": pathlib.Path, "None": type(None), "...": ...}
_GENERIC_HINTS: dict[str, Any] = {"list": list, "dict": dict, "tuple": tuple, "Union": typing.Union}


# Sending


def _describe(node: Any) -> dict[str, Any]:
    metadata = node._metadata
    content = node._value()
    if type(node).__name__ in _BOXES:
        content = _map_children(_describe, content)
    hints = {name: getattr(metadata, name) for name in _HINTS if hasattr(metadata, name)}
    return {
        "node": type(node).__name__,
        "content": content,
        "hints": {name: _describe_hint(hint) for name, hint in hints.items()},
        "key": metadata.key,
        "optional": metadata.optional,
        "flags": metadata.flags,  # the node's own object, by which the guard knows a private node
        "flags_root": metadata.flags_root,
        "enum": vars(node).get("enum_type"),
    }


def _map_children(convert: Any, content: Any) -> Any:
    """A union's child becomes a tuple of one. A box may also be None, missing or interpolated."""
    if content is None or type(content) is str:
        return content
    if type(content) is dict:
        return {key: convert(child) for key, child in content.items()}
    if type(content) is list:
        return list(map(convert, content))
    return convert(content[0]) if type(content) is tuple else (convert(content),)


def _describe_hint(hint: Any) -> Any:
    for name, simple in _SIMPLE_HINTS.items():
        if hint is simple:
            return name
    origin = typing.get_origin(hint)
    if origin is None:
        return hint
    name = "Union" if origin in (typing.Union, types.UnionType) else origin.__name__
    return name, *map(_describe_hint, typing.get_args(hint))


def _nodes_under(node: Any) -> Iterator[Any]:
    yield node
    children: list[Any] = []
    if type(node).__name__ in _BOXES:
        _map_children(children.append, node._value())
    for child in children:
        yield from _nodes_under(child)


def _interpolations(config: Any) -> list[str]:
    values = (node._value() for node in _nodes_under(config))
    return [value for value in values if isinstance(value, str) and "${" in value]


def _resolvers(config: Any) -> set[str]:
    """Those that reading it would call, but for the harmless."""
    from omegaconf.grammar_parser import parse

    found = set()
    trees = list(map(parse, _interpolations(config)))
    while trees:
        tree = trees.pop()
        if type(tree).__name__ == "ResolverNameContext":
            found.add(tree.getText())
        trees += getattr(tree, "children", None) or ()
    return found - _HARMLESS_RESOLVERS


# Receiving


def make_config(description: dict[str, Any], inherited: dict[str, bool], parent: Any) -> Any:
    if parent is not None and dotted(type(parent)) not in _CONTAINERS:
        raise TypeError("a configuration's parent is no configuration")
    config = _make_node(description, parent)
    config._metadata.flags.update(inherited)
    if resolvers := _resolvers(config):
        raise ValueError(f"a configuration would call the resolver {min(resolvers)}")
    return config


def _make_node(description: dict[str, Any], parent: Any) -> Any:
    """Without the node's constructor, which would convert values and obey its read-only flag."""
    import omegaconf

    name = description["node"]
    if name not in _NODES:
        raise ValueError("a configuration has an unknown kind of node")
    node = object.__new__(getattr(omegaconf, name))
    hints = {field: _make_hint(hint) for field, hint in description["hints"].items()}
    has_elements = name in ("DictConfig", "ListConfig")
    metadata = (omegaconf.base.ContainerMetadata if has_elements else omegaconf.base.Metadata)(
        key=description["key"],
        optional=description["optional"],
        flags=dict(description["flags"]),
        flags_root=description["flags_root"],
        **hints,
    )
    omegaconf.Node.__init__(node, parent, metadata)
    content = description["content"]
    if name in _BOXES:
        vars(node)["_content"] = _map_children(lambda child: _make_node(child, node), content)
    else:
        vars(node)["_val"] = content
    if name == "EnumNode":
        members = description["enum"].__members__
        node.enum_type = description["enum"]
        node.fields = {label: member.value for label, member in members.items()}
    return node


def _make_hint(description: Any) -> Any:
    if type(description) is str:
        return _SIMPLE_HINTS[description]
    if type(description) is not tuple:
        return description
    name, *arguments = description
    origin = _GENERIC_HINTS[name]
    return origin[tuple(map(_make_hint, arguments))] if arguments else origin


class OmegaConf(Adapter):
    constructors = {"omegaconf.config": make_config}

    def recipe(self, value: Any) -> Recipe | None:
        """A part of a configuration takes the rest along only if it may refer to that."""
        if dotted(type(value)) not in _CONTAINERS or _resolvers(value):
            return None
        if any(type(node).__name__ not in _NODES for node in _nodes_under(value)):
            return None
        parent = value._get_parent_container() if _interpolations(value) else None
        flags = {name: value._get_flag(name) for name in _FLAGS} if parent is None else {}
        inherited = {name: flag for name, flag in flags.items() if flag is not None}
        return Recipe(make_config, (_describe(value), inherited, parent), holds_objects=True)

    def objection(self, value: Any) -> str | None:
        if dotted(type(value)) not in _CONTAINERS or not (resolvers := _resolvers(value)):
            return None
        return (
            f"is a configuration that calls the resolver {min(resolvers)}, which would run on the "
            "node that reads it. Put the values in first, with OmegaConf.resolve(config)."
        )

    def local_recipe(self, value: Any) -> Recipe | None:
        return common.as_pickled(value) if has_base(type(value), *_CONTAINERS) else None


ADAPTER = OmegaConf()
