"""A run's code as text, for an operator to read before approving it."""

import difflib

from convoyfl.protocol.messages import Bundle


def as_text(bundle: Bundle) -> str:
    """All of a bundle that will be executed or installed."""
    lines = [f"# flow: {bundle.main}.{bundle.flow_class}"]
    needed = [requirement for requirement in bundle.needs.values() if requirement]
    for requirement in [*bundle.requirements, *needed]:
        lines.append(f"# requires: {requirement!r}")
    if bundle.imports:
        lines.append(f"# imports: {', '.join(bundle.imports)}")
    for name in bundle.trusted_types:
        lines.append(f"# its state may call: {name!r}")
    for module in bundle.modules:
        lines += ["", f"# ===== module {module.name} =====", module.source.rstrip()]
    if bundle.values:
        lines += ["", "# ===== set from outside the top level ====="]
        lines += [f"{name.replace(':', '.')} = {text}" for name, text in bundle.values.items()]
    return "\n".join(lines)


def changes(old: Bundle, new: Bundle, old_name: str, new_name: str) -> str:
    """A unified diff of the two texts, headed by their names."""
    old_lines = as_text(old).splitlines()
    new_lines = as_text(new).splitlines()
    return "\n".join(difflib.unified_diff(old_lines, new_lines, old_name, new_name, lineterm=""))
