"""Sets up and starts a Director and its Envoys."""

import io
import socket
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from signal import SIGCONT, SIGTERM
from typing import Any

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
from convoyfl.node.settings import ConfigFile, EnvoySettings
from convoyfl.testing.processes import EnvoyNode, Node
from convoyfl.testing.relay import Relay
from convoyfl.text import check_name
from convoyfl.transport.enrolment import join
from convoyfl.transport.identity import CARD, split_address
from convoyfl.worker.sources import script_class


class Federation:
    """The real Director and Envoys as separate processes, with mutual TLS and the real defaults.

    `folder` holds `director`, `envoys/NAME` and `users/NAME`. Given again, it goes on from there.
    """

    def __init__(
        self,
        collaborators: Iterable[Collaborator],
        aggregator: Aggregator | None = None,
        envoy_settings: Mapping[str, Any] | None = None,
        folder: str | Path | None = None,
        faulty_links: bool = False,
    ) -> None:
        self._collaborators = [Collaborator(c) if isinstance(c, str) else c for c in collaborators]
        names = [check_name(each.name, "A site's name") for each in self._collaborators]
        if len(set(names)) < len(names):
            raise ValueError("Two collaborators have the same name. Give each its own.")
        self._aggregator = aggregator or Aggregator()
        self._settings = {
            key: type_names(key, value) if key.endswith("_data_types") else value
            for key, value in (envoy_settings or {}).items()
        }
        self._given_folder = folder
        self._faulty_links = faulty_links
        self._resources = ExitStack()
        self.envoys: dict[str, EnvoyNode] = {}

    def __enter__(self) -> "Federation":
        refuse_during_import("starts a federation")
        with ExitStack() as resources:
            self._start(resources)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ExperimentFailed) and "message is kept at" in error.error_traceback:
            error.add_note(
                'To see it here: Federation(..., envoy_settings={"error_detail": "full"})'
            )
        self._resources.close()

    def runtime(
        self, collaborators: Iterable[str] | None = None, **options: Any
    ) -> FederatedRuntime:
        """A `FederatedRuntime` for this federation, by default with all its sites."""
        options.setdefault("identity", self.identity)
        return FederatedRuntime(
            list(self.envoys) if collaborators is None else collaborators, **options
        )

    def add_user(self, name: str, role: str = "user") -> Path:
        """Enrol a further user, and return their identity folder."""
        return self._enrol(name, role, self.folder / "users" / name)

    def _start(self, resources: ExitStack) -> None:
        folder = self._given_folder or resources.enter_context(
            tempfile.TemporaryDirectory(prefix="convoy-")
        )
        self.folder = Path(folder).absolute()
        self.director = Node("director", self.folder / "director")
        port = self._claim_port(resources)
        resources.callback(self._stop_nodes)
        _configure(self.director, "director.yaml", {}, AGGREGATOR, self._aggregator)
        self.director.start(wait=False)
        for site in self._collaborators:
            relay = Relay(port) if self._faulty_links else None
            node = EnvoyNode(self.folder / "envoys" / site.name, relay, self.director)
            self.envoys[site.name], settings = node, self._settings
            if relay:
                resources.callback(relay.close)
                settings = settings | {"director_port": relay.port}
            ConfigFile(_configure(node, "envoy.yaml", settings, site.name, site)).settings(
                EnvoySettings
            )
        self.director.wait_until_ready()
        for name, node in self.envoys.items():
            self._enrol(name, "envoy", node.folder)
            node.start(wait=False)
        self.identity = self.add_user(_free_name("user", self.envoys))
        for node in self.envoys.values():
            node.wait_until_ready()

    def _claim_port(self, resources: ExitStack) -> int:
        is_new = not (self.director.folder / "address").exists()
        if not is_new:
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
        if not (folder / CARD).exists():
            invitation = make_private(folder) / "invitation.json"
            self._home.invite(name, role, invitation)
            in_background(join(invitation, folder)).result()
            invitation.unlink()
        return folder

    def _stop_nodes(self) -> None:
        nodes = [*self.envoys.values(), self.director]
        for node in nodes:
            node.signal(SIGTERM, SIGCONT)
        for node in nodes:
            node.wait()


def _free_name(name: str, taken: Iterable[str]) -> str:
    return _free_name(f"{name}1", taken) if name in taken else name


def _configure(
    node: Node, filename: str, settings: dict[str, Any], name: str, participant: Participant
) -> Path:
    content: dict[str, Any] = {"settings": settings}
    make_private(node.folder)
    if participant.private_attributes or participant.private_attributes_callable:
        pickled = io.BytesIO()
        cloudpickle.dump([str(Path(entry).absolute()) for entry in sys.path], pickled)
        _ParticipantPickler(pickled).dump(participant)
        write_private(node.folder / "participant.pickle", pickled.getvalue())
        content[name] = {"pickled": str(node.folder / "participant.pickle")}
    write_private(node.folder / filename, yaml.safe_dump(content).encode())
    return node.folder / filename


class _ParticipantPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A class of the user's script is the flow's own at the node, if the flow has it."""
        if isinstance(value, type) and value.__module__ == "__main__":
            return script_class, (value.__qualname__, cloudpickle.dumps(value))
        return super().reducer_override(value)
