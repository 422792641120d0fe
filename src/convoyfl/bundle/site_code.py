"""Tells whether two versions of a flow are the same as far as a site can see."""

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
    dumps, members = [], {name: list[str]() for name in lineage}
    # The flow's module goes first under any name, as renaming its file changes nothing.
    for module in sorted(bundle.modules, key=lambda module: module.name != bundle.main):
        for node in ast.parse(module.source).body:
            if not (isinstance(node, ast.ClassDef) and node.name in flows):
                dumps.append(ast.dump(node))
            elif node.name in lineage:
                members[node.name] += [
                    ast.dump(each)
                    for each in node.body
                    if getattr(each, "name", None) not in lineage[node.name] and not _is_inert(each)
                ]
    values = {key.partition(":")[2]: text for key, text in bundle.values.items()}
    in_order = [dump for name in lineage for dump in members[name]]
    return new_hash(encode((dumps, in_order, values))).hexdigest()


def _is_inert(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Pass)
