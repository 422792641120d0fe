"""Runs flows on a Director and its Envoys."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from convoyfl.bundle.loading import refuse_during_import
from convoyfl.client.calls import SILENCE, Client, user_identity
from convoyfl.client.progress import say
from convoyfl.client.remote_run import RemoteRun
from convoyfl.client.shipping import Shipment, Terms
from convoyfl.errors import ConvoyError, FlowError
from convoyfl.flow import analysis
from convoyfl.flow.handle import Run, new_run_id
from convoyfl.flow.options import Types, type_names, type_rule
from convoyfl.flow.policy import Policy
from convoyfl.flow.spec import FLSpec, RunRequest, Runtime, adopt_run
from convoyfl.flow.steps import place_of
from convoyfl.protocol.messages import Empty, Offer, Resumption, Submission, files_of
from convoyfl.protocol.reports import RunInfo, RunQuery
from convoyfl.text import check_name
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection
from convoyfl.transport.identity import Credentials, Identity, join_address
from convoyfl.transport.transfer import CHUNK, smaller, upload


@dataclass(frozen=True)
class FederationStatus:
    director: str
    envoys: dict[str, str]


class FederatedRuntime(Runtime):
    """Nothing is dialled until it is needed. `docs/reference.md` explains each argument."""

    aggregator = "aggregator"

    def __init__(
        self,
        collaborators: Iterable[str] | None = None,
        director: Mapping[str, Any] | None = None,
        notebook_path: str | os.PathLike[str] | None = None,
        tls: bool | None = None,
        *,
        identity: str | os.PathLike[str] | None = None,
        policy: Policy | None = None,
        allowed_data_types: Types = None,
        prohibited_data_types: Types = None,
        trusted_types: Types = None,
        requirements: Iterable[str] = (),
    ) -> None:
        if policy is not None and not isinstance(policy, Policy):
            raise TypeError(
                f"policy must be a Policy, as in Policy(stragglers=...), not {policy!r}."
            )
        if identity is not None and (director is not None or tls is False):
            raise ValueError(
                "An identity has its own Director and uses TLS. Leave out director= and tls=."
            )
        self.collaborators = collaborators
        self.policy = policy or Policy()
        self.notebook_path = Path(notebook_path).expanduser().absolute() if notebook_path else None
        self._type_rule = type_rule(allowed_data_types, prohibited_data_types)
        self._trusted = type_names("trusted_types", trusted_types) or []
        self._requirements = [requirements] if isinstance(requirements, str) else list(requirements)
        self._identity_folder = identity
        self._director = None if director is None else _Director.parse(director, tls)

    @property
    def collaborators(self) -> list[str]:
        if self._sites is None:
            return list(self.status().envoys)
        return list(self._sites)

    @collaborators.setter
    def collaborators(self, names: Iterable[str] | None) -> None:
        if isinstance(names, str):
            raise TypeError(f"collaborators must be a list of names, such as [{names!r}].")
        given = None if names is None else [getattr(name, "name", name) for name in names]
        self._sites = (
            None if given is None else [str(check_name(n, "A site's name")) for n in given]
        )

    def status(self) -> FederationStatus:
        info = self._client.ask(calls.GET_FEDERATION, Empty())
        return FederationStatus(info.director, {each.name: each.state for each in info.envoys})

    def get_envoys(self) -> list[str]:
        """Print a table of the Envoys, and return the names of those that are online."""
        info = self._client.ask(calls.GET_FEDERATION, Empty())
        print(info.table())
        return [each.name for each in info.envoys if each.state != "offline"]

    def runs(self) -> list[Run]:
        """This user's runs, oldest first."""
        runs: list[Run] = []
        for info in self._client.runs():
            runs.append(run := RemoteRun(info.id, self._client, self._trusted))
            run.know(info)
        return runs

    def attach(self, run_id: str) -> Run:
        run = RemoteRun(run_id, self._client, self._trusted)
        run.info()
        return run

    def launch(self, flow: FLSpec, request: RunRequest) -> Run:
        analysis.check(type(flow))
        run_id = request.resume or new_run_id()
        with tempfile.TemporaryDirectory(prefix="convoy-") as folder:
            shipment = Shipment(flow, self._terms(self._sites_for(flow, request)), Path(folder))
            message: Submission | Resumption
            if request.resume:
                update = shipment.pack(request.update) if request.update else None
                experiment, blobs = shipment.experiment(), files_of(update)
                token, seeded = secrets.token_hex(8), list(analysis.site_seed(flow))
                message = Resumption(run_id, token, experiment, update, request.redo, seeded)
            else:
                state, seed = shipment.pack(vars(flow)), shipment.seed()
                experiment, blobs = shipment.experiment(), files_of(state, seed)
                message = Submission(run_id, experiment, state, seed)
            for notice in shipment.notices(experiment):
                say(notice)
            run = RemoteRun(run_id, self._client, self._trusted, (flow, experiment.bundle))
            try:
                self._send(message, Offer(run_id, None, list(blobs.values())), Path(folder), run)
            except KeyboardInterrupt:
                with suppress(ConvoyError):  # the Director may have stored it at that moment
                    self._client.ask(calls.STOP, RunQuery(run_id), patience=1)
                raise
        adopt_run(flow, run)
        say(f"Run {run_id} {'resumed' if request.resume else 'submitted'}: {type(flow).__name__}")
        if request.blocking:
            self._wait_or_stop(run)
        return run

    def _send(
        self, message: Submission | Resumption, offer: Offer, folder: Path, run: RemoteRun
    ) -> None:
        chunk = CHUNK

        async def send(connection: Connection) -> None:
            nonlocal chunk
            if offer.blobs:
                this_chunk, chunk = chunk, smaller(chunk)
                await upload(connection, offer, folder, SILENCE, this_chunk)
            if isinstance(message, Submission):
                await connection.ask(calls.SUBMIT, message, 600)
            else:
                run.display.shown = (await connection.ask(calls.RESUME, message, 600)).number - 1

        self._client.do(send, patience=None)

    @staticmethod
    def _wait_or_stop(run: RemoteRun) -> None:
        try:
            run.wait()
        except KeyboardInterrupt:
            say(f"Stopping run {run.id}. Press Ctrl+C again to leave it running.")
            run.stop()
            run.display.finish(run.info())
            raise KeyboardInterrupt from None  # anew: our own frames would push the advice away

    def _sites_for(self, flow: FLSpec, request: RunRequest) -> list[str]:
        if request.resume:
            run = self._client.ask(calls.GET_RUN, RunQuery(request.resume, kinds=[]), None).run
            _require_next_step(type(flow), run)
            # A site that has enrolled since is not of this run.
            return list(run.sites if self._sites is None else self._sites)
        if self._sites is None:
            return [e.name for e in self._client.ask(calls.GET_FEDERATION, Empty(), None).envoys]
        return self._sites

    def _terms(self, sites: list[str]) -> Terms:
        return Terms(
            sites,
            self.policy,
            self._type_rule,
            self._trusted,
            self.notebook_path,
            self._requirements,
        )

    @cached_property
    def _client(self) -> Client:
        refuse_during_import("dials the Director")
        return Client(
            self._director.identity() if self._director else user_identity(self._identity_folder)
        )


def _require_next_step(flow_class: type[FLSpec], run: RunInfo) -> None:
    """Before the Director replaces the stored code, which may be the only copy that fits."""
    if run.next_step and place_of(flow_class, run.next_step) is None:
        raise FlowError(
            f"Run {run.id} ({run.flow}) is at the step {run.next_step!r}, which "
            f"{flow_class.__name__} does not have. Check the run's id, and keep that step until "
            "the run is past it."
        )


@dataclass(frozen=True)
class _Director:
    """OpenFL's `director=` dict."""

    address: str
    files: list[Path] | None

    @classmethod
    def parse(cls, given: Mapping[str, Any], tls: bool | None) -> "_Director":
        file_keys = "cert_chain", "api_private_key", "api_cert"
        uses_tls = any(given.get(key) for key in file_keys) if tls is None else tls
        needed = ("director_node_fqdn", "director_port", *(file_keys if uses_tls else ()))
        if missing := [key for key in needed if not given.get(key)]:
            raise ValueError(f"The director= dict needs {', '.join(missing)}.")
        address = join_address(given["director_node_fqdn"], int(given["director_port"]))
        files = (
            [Path(given[key]).expanduser().absolute() for key in file_keys] if uses_tls else None
        )
        return cls(address, files)

    def identity(self) -> Identity:
        if self.files is None:
            return Identity(self.address, "user", None)
        return Identity(self.address, "", Credentials.read(*self.files))
