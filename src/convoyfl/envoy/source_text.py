"""A run's code as text, for an operator to read before approving it."""

import difflib
import hashlib

from convoyfl.protocol.messages import Bundle, File


def as_text(bundle: Bundle) -> str:
    """All of a bundle that will be executed, installed or written."""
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
    if bundle.generators:
        lines += ["", "# ===== the states of random generators ====="]
        lines += [f"{name.replace(':', '.')}: {text}" for name, text in bundle.generators.items()]
    for file in bundle.files:
        lines += ["", *_file_lines(file)]
    return "\n".join(lines)


def _file_lines(file: File) -> list[str]:
    """Text is shown whole, behind a bar so that it cannot pass for the end of the file."""
    lines = [
        f"# ===== file {file.path} =====",
        f"# {len(file.data)} bytes, SHA-256 {hashlib.sha256(file.data).hexdigest()}",
        *(f"# beside the modules as {name}" for name in file.beside if name != file.path),
    ]
    try:
        text = file.data.decode()
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        return [*lines, "# It is not text. Loading it as a pickle would run whatever it holds."]
    return [*lines, *(f"| {line}" for line in text.splitlines())]


def changes(old: Bundle, new: Bundle, old_name: str, new_name: str) -> str:
    """A unified diff of the two texts, headed by their names."""
    old_lines = as_text(old).splitlines()
    new_lines = as_text(new).splitlines()
    return "\n".join(difflib.unified_diff(old_lines, new_lines, old_name, new_name, lineterm=""))
