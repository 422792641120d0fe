"""The `convoy` command. Exit status: 0 done, 1 failed, 2 wrong usage, 130 after Ctrl+C.

`parser.py` lists every command with the function that carries it out, and only that function's
module is imported.

    who gives it             module
    -----------------------  ----------------------------------------------------------------
    a user                   `runs`, and `viewing` for `ui` and `report`
    a user or a site         `joining`
    the Director's operator  `director`
    a site's operator        `site`, and `checking` for `check`
    either operator          `nodes` for `start`, with the help of `config`, `serving` and `log`

The first two rows must work on a machine that cannot be a node. So they, and the `output` and
`exporting` that all share, import nothing from `convoyfl.node` or `convoyfl.linux`.
"""

import importlib
import io
import os
import sys
from argparse import Namespace

from convoyfl.cli.parser import build_parser


def main(arguments: list[str] | None = None) -> None:
    """Carry out a command. A user's mistake prints as a message, and our own as a traceback."""
    options = build_parser().parse_args(arguments)
    # Imported only now, so that --help and usage errors are instant.
    from convoyfl.errors import ConvoyError
    from convoyfl.text import printable

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    module, _, function = options.handler.partition(":")
    try:
        _check_machine(options)
        getattr(importlib.import_module(f"convoyfl.{module}"), function)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes once more as it exits, and
        # that must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ConvoyError, OSError, ValueError) as error:
        print(f"convoy: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _check_machine(options: Namespace) -> None:
    """Comes before the command's module is imported, as that may fail where no node can run."""
    if not options.is_for_nodes:
        from convoyfl.protocol.names import check_variables

        check_variables(os.environ)  # a node checks them with its settings
    elif sys.platform != "linux":
        from convoyfl.linux import require_linux

        require_linux(f"`{options.parser.prog}`")
