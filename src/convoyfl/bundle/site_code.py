"""Tells whether two versions of a flow are the same as far as a site can see.

A run that is resumed with corrected code may keep the results that sites have delivered only if
they would compute the same again. The hash is stored with the run, so its recipe must not change.
"""

import ast
from collections.abc import Collection, Mapping

from convoyfl.protocol.messages import Bundle, encode, new_hash


def site_code(
    bundle: Bundle, lineage: Mapping[str, Collection[str]], flows: Collection[str]
) -> str:
    """A hash that is blind to layout, comments, aggregator steps and the names of flow classes.

    `lineage` has the flow's class and its bases, each with the aggregator steps that it defines.
    `flows` names every flow class, since a corrected flow may well be a new one beside the old.
    """
    outside_flows: list[str] = []
    members: dict[str, list[str]] = {name: [] for name in lineage}
    # The flow's module goes first under any name, as renaming its file changes nothing.
    for module in sorted(bundle.modules, key=lambda module: module.name != bundle.main):
        for node in ast.parse(module.source).body:
            if not (isinstance(node, ast.ClassDef) and node.name in flows):
                outside_flows.append(ast.dump(node))
            elif node.name in lineage:
                members[node.name] += _seen_by_sites(node, aggregator_steps=lineage[node.name])
    inside_flow = [dump for name in lineage for dump in members[name]]
    values = {key.partition(":")[2]: text for key, text in bundle.values.items()}
    seen: list[object] = [outside_flows, inside_flow, values]
    if bundle.files:
        seen.append(bundle.files)
    return new_hash(encode(seen)).hexdigest()


def _seen_by_sites(flow: ast.ClassDef, aggregator_steps: Collection[str]) -> list[str]:
    return [
        ast.dump(member)
        for member in flow.body
        if getattr(member, "name", None) not in aggregator_steps and not _does_nothing(member)
    ]


def _does_nothing(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Pass)
