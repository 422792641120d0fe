"""Checks the names that people type: those of sites and users, and those of types."""

import builtins
import re

from convoyfl import limits

_NICKNAMES = {"np": "numpy", "pd": "pandas", "nn": "torch.nn", "tf": "tensorflow", "sp": "scipy"}


def check_name(name: object, what: str = "A name") -> str:
    """Return a site's or user's name, or raise a `ValueError` that begins with `what`.

    The rule is strict because the name stands in certificates, logs and folder names.
    """
    if not (
        isinstance(name, str)
        and re.fullmatch(r"\w([\w .@+-]*\w)?", name)
        and len(name.encode()) <= limits.NAME_BYTES
        and name != "aggregator"
    ):
        raise ValueError(
            f"{what} must be up to {limits.NAME_BYTES} bytes of letters and digits, with spaces "
            f"or any of _.@+- between them, and not 'aggregator'. {name!r:.200} is not."
        )
    return name


def check_type_rule(allowed: object, prohibited: object) -> None:
    """Raise `ValueError` unless at most one list is given, and each name in it could be a type's.

    Nothing is imported, since a node checks its settings with this.
    """
    if allowed is not None and prohibited is not None:
        raise ValueError("Give allowed_data_types or prohibited_data_types, not both.")
    for names in (allowed, prohibited):
        if isinstance(names, list):
            for name in names:
                _check_type_name(name)


def _check_type_name(name: str) -> None:
    library, _, rest = name.partition(".")
    if library in _NICKNAMES:
        raise ValueError(f"Write {name!r} in full: '{_NICKNAMES[library]}.{rest}'.")
    is_dotted = "." in name and all(part.isidentifier() for part in name.split("."))
    is_builtin = isinstance(getattr(builtins, name, None), type)
    if not (is_dotted or is_builtin):
        raise ValueError(f"{name!r} is not the dotted name of a type, such as 'pandas.DataFrame'.")
