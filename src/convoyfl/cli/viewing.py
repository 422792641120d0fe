"""`convoy ui` and `convoy report`."""

import signal
from argparse import Namespace
from contextlib import suppress

from convoyfl.cli.output import show
from convoyfl.cli.runs import client_of
from convoyfl.client.calls import BRIEFLY
from convoyfl.ui import pages
from convoyfl.ui.feed import Feed
from convoyfl.ui.server import Dashboard


def ui(options: Namespace) -> None:
    with Dashboard(client_of(options), options.port) as dashboard, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # ends it as Ctrl+C does
        advice = "Whoever has this address acts as you. Ctrl+C ends it."
        show(options, {"url": dashboard.url}, lambda: f"{dashboard.url}\n{advice}")
        dashboard.serve_forever()


def report(options: Namespace) -> None:
    with Feed(client_of(options), patience=BRIEFLY).run(options.run) as (info, history):
        options.out.write_text(pages.report(info, history), "utf-8")
    show(options, {"out": str(options.out)}, lambda: f"Wrote {options.out}.")
