"""The `convoy` command. Exit status: 0 done, 1 failed, 2 wrong usage."""

import importlib
import io
import os
import sys

from convoyfl.cli.parser import build_parser


def main(arguments: list[str] | None = None) -> None:
    options = build_parser().parse_args(arguments)
    # Imported only now, so that --help and usage errors are instant.
    from convoyfl.errors import ConvoyError
    from convoyfl.text import printable

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    module, _, function = options.handler.partition(":")
    try:
        getattr(importlib.import_module(f"convoyfl.{module}"), function)(options)
        sys.stdout.flush()
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ConvoyError, OSError, ValueError) as error:
        print(f"convoy: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
