"""The processes of a test federation."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from convoyfl.errors import ConvoyError
from convoyfl.testing.relay import Relay

_START_SECONDS = 120
# These sites share one machine, where threads that spin while they wait only starve the others.
_SHARED_CORES = {"OMP_WAIT_POLICY": "PASSIVE"}


class Node:
    """A Director or an Envoy, started with the `convoy` command. Its log is `log` in its folder."""

    def __init__(self, role: str, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log"
        self._role = role
        self._process: subprocess.Popen[bytes] | None = None
        self._ready: int | None = None

    @property
    def pid(self) -> int:
        if self._process is None:
            raise ConvoyError(f"The {self._role} has not been started.")
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, env: Mapping[str, str] | None = None, *, wait: bool = True) -> None:
        """Returns once the node is ready: the Director listens, or has heard from the Envoy."""
        if self.is_running:
            raise ConvoyError(f"The {self._role} is already running.")
        self._release()
        self._ready, theirs = os.pipe()
        command = [sys.executable, "-P", "-m", "convoyfl", self._role, "start", str(self.folder)]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*command, "--parent-fd", str(theirs)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_SHARED_CORES | os.environ | dict(env or {}),
                pass_fds=[theirs],
                start_new_session=True,  # Ctrl+C is for the user's run, not for its federation
            )
        os.close(theirs)
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        assert self._ready is not None
        poll = select.poll()
        poll.register(self._ready, select.POLLIN)
        if not poll.poll(_START_SECONDS * 1000) or not os.read(self._ready, 1):
            self.kill()
            tail = self.log.read_text(errors="replace")[-2000:]
            raise ConvoyError(f"The {self._role} in {self.folder} did not start:\n{tail}")

    def kill(self) -> None:
        """SIGKILL, as a crash or a power cut would."""
        self.signal(signal.SIGKILL)
        self.wait()

    def stop(self) -> None:
        """SIGTERM, as a service manager would."""
        self.signal(signal.SIGTERM, signal.SIGCONT)
        self.wait()

    def signal(self, *numbers: int) -> None:
        for number in numbers if self._process else ():
            self._process.send_signal(number)  # type: ignore[union-attr]

    def wait(self, timeout: float = 20) -> int | None:
        """The exit status. A node that outstays `timeout` is killed."""
        if self._process is None:
            return None
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._release()
        return self._process.wait()

    def _release(self) -> None:
        if self._ready is not None:
            os.close(self._ready)
            self._ready = None


class EnvoyNode(Node):
    def __init__(self, folder: Path, relay: Relay | None, director: Node) -> None:
        super().__init__("envoy", folder)
        self._relay = relay
        self._director = director

    @property
    def link(self) -> Relay:
        if self._relay is None:
            raise ConvoyError("Links can fail only in a Federation(faulty_links=True).")
        return self._relay

    def start(self, env: Mapping[str, str] | None = None, *, wait: bool = True) -> None:
        # Nodes start in any order, but an Envoy is not ready until it can reach its Director.
        reachable = self._director.is_running and not (self._relay and self._relay.is_cut)
        super().start(env, wait=wait and reachable)

    def cut(self) -> None:
        self.link.cut()

    def restore(self) -> None:
        self.link.restore()
