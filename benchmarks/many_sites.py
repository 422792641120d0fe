"""One Director and up to a thousand Envoys: the real Envoy code, on real TLS connections.

So many workers do not fit on one machine. The Envoys share one process, and each runs its step in
place of a worker.
"""

import asyncio
import logging
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from benchmarks.faults import until
from benchmarks.flows import Averaging
from benchmarks.rounds import time_flow
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.director.members import Home
from convoyfl.envoy.plan import EnvoyPlan
from convoyfl.envoy.server import serve
from convoyfl.flow.sides import SiteSide
from convoyfl.flow.spec import RuntimeView, blank
from convoyfl.linux import tuning
from convoyfl.node.settings import EnvoySettings
from convoyfl.node.supervisor import loop
from convoyfl.protocol.jobs import PrivateSource, Ready, TaskDone
from convoyfl.protocol.messages import OwnState
from convoyfl.testing import Federation
from convoyfl.transport.enrolment import join
from convoyfl.transport.identity import Identity

VOCABULARY = Vocabulary(Averaging.__module__, lambda module: False)
IDLE_SECONDS = 12
ROUNDS = 12


class StepInPlace:
    def __init__(self, setup):
        self._side = SiteSide(blank(Averaging, RuntimeView([]), {"input": setup.site}), {})
        self._blob_store = BlobStore(Path(setup.blobs))
        self._replies = asyncio.Queue()
        self._replies.put_nowait(Ready([], ""))
        self.reply = self._replies.get

    def send(self, work):
        self._side.receive(load(work.task.state, self._blob_store, VOCABULARY), work.task.filter)
        following = self._side.run(work.task.step)
        state = pack(self._side.public(), self._blob_store, VOCABULARY)
        self._replies.put_nowait(TaskDone(following, state, OwnState(state, [], [], {}), [], 0, {}))


@asynccontextmanager
async def in_place(setup, place, on_output):
    yield StepInPlace(setup)


async def host_envoys(folder, count):
    loop.supervised = in_place
    home = Home.open(folder / "director")
    envoys = []
    for name in (f"site-{index}" for index in range(count)):
        own = folder / "envoys" / name
        invitation = folder / "invitation"
        home.invite(name, "envoy", invitation)
        await join(invitation, own)
        plan = EnvoyPlan(own, own, Identity.load(own), EnvoySettings(), PrivateSource())
        envoys.append(asyncio.create_task(serve(plan, lambda: None)))
    await asyncio.gather(*envoys)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def measure(count):
    with Federation([]) as federation:
        runtime = federation.runtime([f"site-{index}" for index in range(count)])
        director = psutil.Process(federation.director.pid)

        def all_online():
            time.sleep(0.1)
            return list(runtime.status().envoys.values()).count("waiting") == count

        empty = director.memory_info().rss
        host = subprocess.Popen([sys.executable, "-m", __name__, federation.folder, str(count)])
        try:
            until(all_online)
            before = cpu_seconds(director)
            time.sleep(IDLE_SECONDS)
            figures = {
                "idle_cpu": (cpu_seconds(director) - before) / IDLE_SECONDS,
                "idle_kb": (director.memory_info().rss - empty) / count / 1000,
            }
            before = cpu_seconds(director)
            figures |= time_flow(runtime, 0.001, ROUNDS)[1]
            figures["busy_cpu_s"] = (cpu_seconds(director) - before) / ROUNDS / count
            figures["busy_kb"] = (director.memory_info().rss - empty) / count / 1000
            federation.director.kill()
            restarted = time.monotonic()
            federation.director.start()
            until(all_online)
            return figures | {"back_s": time.monotonic() - restarted}
        finally:
            host.kill()
            host.wait()


if __name__ == "__main__":
    tuning.allow_many_files()
    logging.disable(logging.WARNING)  # each Envoy would tell of the Director's restart
    asyncio.run(host_envoys(Path(sys.argv[1]), int(sys.argv[2])))
