"""Sets up and starts a Director and its Envoys."""

import io
import signal
import socket
import sys
from collections.abc import Container, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import cloudpickle
import yaml

from convoyfl.bundle.loading import refuse_during_import
from convoyfl.client.calls import in_background
from convoyfl.client.federated import FederatedRuntime
from convoyfl.director.members import Home
from convoyfl.disk.files import make_private, write_private
from convoyfl.errors import AGGREGATOR, ExperimentFailed
from convoyfl.flow.options import type_names
from convoyfl.flow.participants import Aggregator, Collaborator, Participant
from convoyfl.linux import require_linux
from convoyfl.node.settings import ConfigFile, EnvoySettings
from convoyfl.protocol.names import check_name
from convoyfl.testing.processes import EnvoyNode, Node
from convoyfl.testing.relay import Relay
from convoyfl.testing.remains import PARTICIPANT, temporary_folder
from convoyfl.transport.enrolment import join
from convoyfl.transport.identity import CARD, split_address
from convoyfl.worker.sources import script_class


class Federation:
    """A real federation on this machine, for trying a flow against the faults of a deployment.

    Entering the block starts a Director and an Envoy for each site, as separate processes with
    mutual TLS and the real defaults, and returns once all are ready::

        with Federation(sites) as federation:
            flow.runtime = federation.runtime(policy=Policy(lost_after=3))
            run = flow.run(mode="async")
            federation.envoys["north"].kill()
            federation.envoys["north"].start()
            run.wait()

    Leaving the block stops every node, and they also end if this process dies. A node that does
    not start raises `ConvoyError`, with the end of its log. All traffic stays on loopback.
    It needs Linux, as every node does.

    Args:
        collaborators: The sites, as `LocalRuntime` takes them, or just their names. They are
            pickled to their nodes, so steps' changes do not show in your objects, and a path that
            a callable opens must be absolute.
        aggregator: Needed only if the aggregator has private attributes.
        envoy_settings: Every Envoy's settings. With `{"error_detail": "full"}` a failure has the
            message of a site's exception, which otherwise stays at the site.
        folder: Holds `director`, `envoys/NAME` and `users/NAME`. Given again, the federation goes
            on from what is stored there. By default a temporary one, removed with the block.
            If the failure of a node or a run ends the block, the logs stay, and it says where.
        faulty_links: Have each Envoy dial through a relay that can cut, reset or throttle it.

    Attributes:
        director: The Director's `Node`, which can be killed, stopped and started.
        envoys: Each site's `EnvoyNode`, by name.
        identity: The user's identity folder, as `convoy --identity` takes it.
        folder: Where the nodes' folders are.
    """

    director: Node
    identity: Path
    folder: Path

    def __init__(
        self,
        collaborators: Iterable[Collaborator | str],
        aggregator: Aggregator | None = None,
        envoy_settings: Mapping[str, Any] | None = None,
        folder: str | Path | None = None,
        faulty_links: bool = False,
    ) -> None:
        require_linux("A Federation")
        self._collaborators = [
            Collaborator(each) if isinstance(each, str) else each for each in collaborators
        ]
        names = [check_name(each.name, "A site's name") for each in self._collaborators]
        if len(set(names)) < len(names):
            raise ValueError("Two collaborators have the same name. Give each its own.")
        self._aggregator = aggregator or Aggregator()
        # The settings go into a YAML file, so classes must become their names.
        self._settings = {
            key: type_names(key, value) if key.endswith("_data_types") else value
            for key, value in (envoy_settings or {}).items()
        }
        self._given_folder = folder
        self._faulty_links = faulty_links
        self._resources = ExitStack()
        self.envoys: dict[str, EnvoyNode] = {}

    def __enter__(self) -> Self:
        refuse_during_import("starts a federation")
        with ExitStack() as resources:
            self._start(resources)
            self._resources = resources.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, ExperimentFailed) and "message is kept at" in error.error_traceback:
            error.add_note(
                'To see it here: Federation(..., envoy_settings={"error_detail": "full"})'
            )
        self._resources.__exit__(kind, error, traceback)

    def runtime(
        self, collaborators: Iterable[str] | None = None, **options: Any
    ) -> FederatedRuntime:
        """A `FederatedRuntime` for this federation, by default with all its sites.

        `options` are that class's keywords, such as `policy`, or `identity` to act as another user.
        """
        options.setdefault("identity", self.identity)
        sites = list(self.envoys) if collaborators is None else collaborators
        return FederatedRuntime(sites, **options)

    def add_user(self, name: str, role: str = "user") -> Path:
        """Enrol a further user, and return their identity folder::

            theirs = federation.runtime(identity=federation.add_user("grace"))

        A `"user"` sees only their own runs, and an `"admin"` everyone's. The Director must be
        running. A name that was added before gets the folder that it has.
        """
        return self._enrol(name, role, self.folder / "users" / name)

    def _start(self, resources: ExitStack) -> None:
        folder = self._given_folder or resources.enter_context(temporary_folder())
        self.folder = Path(folder).absolute()
        self.director = Node("director", self.folder / "director")
        port = self._claim_port(resources)
        resources.callback(self._stop_nodes)
        _configure(self.director, "director.yaml", {}, AGGREGATOR, self._aggregator)
        # Nodes are started without waiting, so that their start-up times overlap.
        self.director.start(wait=False)
        for site in self._collaborators:
            self._prepare_envoy(site, port, resources)
        self.director.wait_until_ready()
        for name, node in self.envoys.items():
            self._enrol(name, "envoy", node.folder)
            node.start(wait=False)
        self.identity = self.add_user(_free_name("user", self.envoys))
        for node in self.envoys.values():
            node.wait_until_ready()

    def _prepare_envoy(self, site: Collaborator, director_port: int, resources: ExitStack) -> None:
        """Make a site's node, its relay if links are to fail, and its configuration."""
        settings = self._settings
        relay = None
        if self._faulty_links:
            relay = Relay(director_port)
            resources.callback(relay.close)
            settings = settings | {"director_port": relay.port}
        node = EnvoyNode(self.folder / "envoys" / site.name, relay, self.director)
        self.envoys[site.name] = node
        config = _configure(node, "envoy.yaml", settings, site.name, site)
        ConfigFile(config).settings(EnvoySettings)  # so that a bad one is raised here, not logged

    def _claim_port(self, resources: ExitStack) -> int:
        """Open the Director's folder, or make it for a free port. Returns the Director's port."""
        if Home.is_at(self.director.folder):
            self._home = Home.open(self.director.folder)
            return split_address(self._home.address)[1]
        # Held bound but not listening, so that nothing else is given it while the Director is down.
        holder = resources.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        self._home = Home.create(self.director.folder, f"127.0.0.1:{port}")
        return port

    def _enrol(self, name: str, role: str, folder: Path) -> Path:
        """Do what `convoy director invite` and `convoy join` do, unless the folder has joined."""
        if not (folder / CARD).exists():
            invitation = make_private(folder) / "invitation.json"
            self._home.invite(name, role, invitation)
            in_background(join(invitation, folder)).result()
            invitation.unlink()
        return folder

    def _stop_nodes(self) -> None:
        nodes = [*self.envoys.values(), self.director]
        for node in nodes:
            node.signal(signal.SIGTERM, signal.SIGCONT)  # a test may have left it paused
        for node in nodes:
            node.wait()


def _free_name(name: str, taken: Container[str]) -> str:
    """Users and sites share one set of names, and a site may well be called "user"."""
    while name in taken:
        name += "1"
    return name


def _configure(
    node: Node, filename: str, settings: dict[str, Any], name: str, participant: Participant
) -> Path:
    """Write a node's YAML file, and beside it the pickled participant. Returns the YAML's path."""
    content: dict[str, object] = {"settings": settings}
    make_private(node.folder)
    if participant.private_attributes or participant.private_attributes_callable:
        pickled = io.BytesIO()
        # The import path goes first: the node needs it to unpickle the participant that follows.
        cloudpickle.dump([str(Path(entry).absolute()) for entry in sys.path], pickled)
        _ParticipantPickler(pickled).dump(participant)
        write_private(node.folder / PARTICIPANT, pickled.getvalue())
        content[name] = {"pickled": str(node.folder / PARTICIPANT)}
    write_private(node.folder / filename, yaml.safe_dump(content).encode())
    return node.folder / filename


class _ParticipantPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a class of the user's script so that a node takes it from the flow's source.

    A copy of the class would be another class than the one that the steps know, and `isinstance`
    would fail. The copy is only for a class that the source does not have.
    """

    def reducer_override(self, value: object) -> object:
        if isinstance(value, type) and value.__module__ == "__main__":
            return script_class, (value.__qualname__, cloudpickle.dumps(value))
        return super().reducer_override(value)
