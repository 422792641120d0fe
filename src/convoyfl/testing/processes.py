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
    """A `Federation`'s Director or one of its Envoys: a process of the `convoy` command::

        federation.director.kill()
        federation.director.start()  # runs go on from what it had stored

    Attributes:
        folder: The node's DIR, as its operator's commands take it.
        log: The file with all that the node has logged, over all its starts.
    """

    def __init__(self, role: str, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log"
        self._role = role
        self._process: subprocess.Popen[bytes] | None = None
        # Our end of a pipe. The node writes a byte to it when ready, and stops when it closes.
        self._ready: int | None = None

    @property
    def pid(self) -> int:
        """The id of the node's latest process. Steps run in its descendants."""
        if self._process is None:
            raise ConvoyError(f"The {self._role} has not been started.")
        return self._process.pid

    @property
    def is_running(self) -> bool:
        """Whether the process is alive, even if paused or cut off."""
        return self._process is not None and self._process.poll() is None

    def start(self, env: Mapping[str, str] | None = None, *, wait: bool = True) -> None:
        """Start the node again, with the variables in `env` added to its environment.

        Returns once it is ready, unless `wait` is false. Raises `ConvoyError` if it is already
        running, or does not start.
        """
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
        """Wait until the Director listens, or has heard from this Envoy.

        If the node exits first, or takes over two minutes, this raises `ConvoyError` with the end
        of its log.
        """
        assert self._ready is not None
        poll = select.poll()
        poll.register(self._ready, select.POLLIN)
        if not poll.poll(_START_SECONDS * 1000) or not os.read(self._ready, 1):
            self.kill()
            tail = self.log.read_text(errors="replace")[-2000:]
            raise ConvoyError(f"The {self._role} in {self.folder} did not start:\n{tail}")

    def kill(self) -> None:
        """End the node with SIGKILL, as a crash would, and return once it has gone."""
        self.signal(signal.SIGKILL)
        self.wait()

    def stop(self) -> None:
        """End the node with SIGTERM, as a service manager would, and return once it has gone."""
        self.signal(signal.SIGTERM, signal.SIGCONT)
        self.wait()

    def signal(self, *numbers: int) -> None:
        """Send signals to the node, if it is running. SIGSTOP freezes it until SIGCONT."""
        if self._process is None:
            return
        for number in numbers:
            self._process.send_signal(number)

    def wait(self, timeout: float = 20) -> int | None:
        """Wait for the node to exit, and return its status, or None if it was never started.

        A node that is still there after `timeout` seconds is killed.
        """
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
    """A site's `Node`. In a `Federation(faulty_links=True)` its link can fail too::

        north = federation.envoys["north"]
        north.cut()  # after the policy's `lost_after`, the site is lost
        north.restore()

    Without faulty links, `link`, `cut` and `restore` raise `ConvoyError`.
    """

    def __init__(self, folder: Path, relay: Relay | None, director: Node) -> None:
        super().__init__("envoy", folder)
        self._relay = relay
        self._director = director

    @property
    def link(self) -> Relay:
        """The relay through which this Envoy dials, for resetting or throttling it."""
        if self._relay is None:
            raise ConvoyError("Links can fail only in a Federation(faulty_links=True).")
        return self._relay

    def start(self, env: Mapping[str, str] | None = None, *, wait: bool = True) -> None:
        """As `Node.start`, but an Envoy that cannot reach its Director is not waited for."""
        reachable = self._director.is_running and not (self._relay and self._relay.is_cut)
        super().start(env, wait=wait and reachable)

    def cut(self) -> None:
        """Stop the link's bytes in both directions. Neither end is told."""
        self.link.cut()

    def restore(self) -> None:
        """Let the bytes flow again after `cut`."""
        self.link.restore()
