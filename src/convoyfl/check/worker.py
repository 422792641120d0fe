"""Starts a worker just as an Envoy does for a run, and has it load a flow that does nothing."""

import asyncio
import tempfile
from pathlib import Path

from convoyfl.node.supervisor.process import WorkerPaths, supervised
from convoyfl.protocol.jobs import Failed, PrivateSource, Setup
from convoyfl.protocol.messages import Bundle, Experiment, Module
from convoyfl.protocol.rules import Rules
from convoyfl.text import bounded, duration

_FLOW = """\
from convoyfl import FLSpec, aggregator, collaborator


class Check(FLSpec):
    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.visit, foreach="sites")

    @collaborator
    def visit(self):
        self.next(self.end)

    @aggregator
    def end(self, inputs):
        pass
"""


async def try_worker(folder: Path, site: str, timeout: float) -> str | None:
    """None if it became ready, and else how it failed, with all that it printed.

    Raises `OSError` if there is no process to be had. Nothing stays behind in the site's `folder`.
    """
    bundle = Bundle([Module("convoy_check", "convoy_check.py", _FLOW)], "convoy_check", "Check")
    experiment = Experiment(bundle, [site], Rules(), site_code="")
    printed: list[str] = []
    # In the site's folder, to be on a run's file system, but apart from a running Envoy's files.
    with tempfile.TemporaryDirectory(prefix="check-", dir=folder) as own:
        blobs = Path(own, "blobs")
        blobs.mkdir()
        setup = Setup("check", site, experiment, str(blobs), PrivateSource(), own=None)
        paths = WorkerPaths(records=Path(own, "workers"), directory=Path(own, "work"))
        async with supervised(setup, paths, printed.append) as worker:
            try:
                reply = await asyncio.wait_for(worker.reply(), timeout)
            except TimeoutError:
                reply = Failed("unresponsive", None, f"It was not ready in {duration(timeout)}.")
    if not isinstance(reply, Failed):
        return None
    return bounded("\n".join([reply.text, *(text.rstrip() for text in printed)]))
