"""Runs flows on a Director and its Envoys."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from convoyfl.bundle.collect import Extras, Modules, Paths
from convoyfl.bundle.loading import refuse_during_import
from convoyfl.client.calls import SILENCE, Client, resume_request, user_identity
from convoyfl.client.progress import say
from convoyfl.client.remote_run import RemoteRun
from convoyfl.client.shipping import Shipment, Terms
from convoyfl.errors import AGGREGATOR, ConvoyError, FlowError
from convoyfl.flow import analysis
from convoyfl.flow.handle import Run, new_run_id
from convoyfl.flow.options import Types, type_names, type_rule
from convoyfl.flow.policy import Policy
from convoyfl.flow.recording import recording
from convoyfl.flow.spec import FLSpec, RunRequest, Runtime, adopt_run
from convoyfl.flow.steps import place_of
from convoyfl.protocol.messages import Offer, Resumption, Submission, files_of
from convoyfl.protocol.names import check_name
from convoyfl.protocol.reports import RunInfo
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection
from convoyfl.transport.identity import Credentials, Identity, join_address
from convoyfl.transport.transfer import CHUNK, smaller, upload

# The Director answers a submission only once it has checked and stored the state.
_STORING_SECONDS = 600


@dataclass(frozen=True)
class FederationStatus:
    """What `FederatedRuntime.status` returns. `envoys` has every enrolled site, by name."""

    director: Literal["waiting", "running"]
    envoys: dict[str, Literal["waiting", "running", "offline"]]


class FederatedRuntime(Runtime):
    """Runs a flow on a federation: aggregator steps at its Director, site steps at its Envoys::

        flow.runtime = FederatedRuntime(["north", "south"], identity="~/convoy/ada")
        run = flow.run(mode="async")

        # Tomorrow, in another process:
        FederatedRuntime(identity="~/convoy/ada").attach(run_id).wait()

    Submitting sends the flow's attributes, the source of its module, and your own modules that
    it imports. From then on the run belongs to the Director, and goes on without this process.
    Runs on disjoint sites go at once, and the others queue in order.

    Making a runtime dials nothing. While the Director is out of reach, submitting, waiting and
    stopping keep trying, and say so. Questions such as `status` raise `ConnectionError` after 5 s.
    A call that your role does not allow raises `PermissionError`.

    Args:
        collaborators: The sites' names. By default every enrolled site, sorted.
        director: In place of `identity`, OpenFL's dict: `director_node_fqdn` and `director_port`,
            and for TLS the files `cert_chain`, `api_private_key` and `api_cert`.
        notebook_path: A saved notebook whose `#| export` cells are to be the source. Without it,
            or without marks, the source is what the flow needs of all that the kernel has run.
        tls: Whether `director` is dialled with TLS; by default, if it names any of the files.
            Without TLS it must be on this machine.
        identity: The folder that `convoy join` made. By default `$CONVOY_IDENTITY`.
        policy: How runs treat sites that fail, lag or vanish. By default `Policy()`.
        allowed_data_types: The only types that may pass between the aggregator and the sites, as
            classes or dotted names. Anything else fails the run as `"policy"`, before it is sent.
        prohibited_data_types: The types that may not. Give this or `allowed_data_types`.
        trusted_types: Classes, with their subclasses, or functions that state may hold, beyond
            the common libraries' and the flow's own. The error for a missing one names it.
        requirements: pip requirements, beside the packages that the source imports. A node
            installs what it lacks only if its settings have `install_requirements: true`.
        files: Files, folders or patterns to send, such as `"labels.json"`. A step finds each by
            its relative path, and beside `__file__`. They are read at each submission, are part
            of the source that sites approve, and count towards its 16 MiB.
        modules: Modules or packages to send though no `import` statement names them, such as
            those that a step loads with `importlib`.
    """

    aggregator = AGGREGATOR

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
        files: Paths = (),
        modules: Modules = (),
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
        self._extras = Extras.parse(files, modules)
        self._identity_folder = identity
        self._director = None if director is None else _Director.parse(director, tls)

    @property
    def collaborators(self) -> list[str]:
        """The sites' names, as a new list. Assign a list, or None for all, to change them.

        If none were given, this asks the Director which sites are enrolled.
        """
        if self._sites is None:
            return list(self.status().envoys)
        return list(self._sites)

    @collaborators.setter
    def collaborators(self, names: Iterable[str] | None) -> None:
        if isinstance(names, str):
            raise TypeError(f"collaborators must be a list of names, such as [{names!r}].")
        self._sites = None if names is None else [_site_name(each) for each in names]

    def status(self) -> FederationStatus:
        """What the Director and each enrolled site are doing at this moment::

            assert runtime.status().envoys["north"] != "offline"

        `director` is `"waiting"` or `"running"`, and a site in `envoys` may also be `"offline"`.
        """
        info = self._client.federation()
        return FederationStatus(info.director, {each.name: each.state for each in info.envoys})

    def get_envoys(self) -> list[str]:
        """Print a table of the Envoys, and return the names of those that are online."""
        info = self._client.federation()
        with recording(wanted=False):  # the terminal may lack a letter of a site's name
            print(info.table())
        return [each.name for each in info.envoys if each.state != "offline"]

    def runs(self) -> list[Run]:
        """The handles of this user's runs, or for an admin of everyone's, oldest first."""
        runs: list[Run] = []
        for info in self._client.runs():
            run = RemoteRun(info.id, self._client, self._trusted)
            run.know(info)
            runs.append(run)
        return runs

    def attach(self, run_id: str) -> Run:
        """The handle of a run that any process submitted, at any earlier time.

        No flow object belongs to it, so read the results with `Run.state`. Raises `LookupError`
        if the Director has no such run.
        """
        run = RemoteRun(run_id, self._client, self._trusted)
        run.info()
        return run

    def launch(self, flow: FLSpec, request: RunRequest) -> Run:
        """Carry out `flow.run()`, which is what you call."""
        analysis.check(type(flow))
        run_id = request.resume or new_run_id()
        with tempfile.TemporaryDirectory(prefix="convoy-") as folder:
            shipment = Shipment(flow, self._terms(self._sites_for(flow, request)), Path(folder))
            # State is packed first, because the experiment's source must have the classes in it.
            message: Submission | Resumption
            if request.resume:
                update = shipment.pack(request.update) if request.update else None
                blobs = files_of(update)
                experiment = shipment.experiment()
                seeded = analysis.site_seed(flow)
                message = resume_request(
                    run_id, request.redo, experiment=experiment, update=update, seeded=seeded
                )
            else:
                state = shipment.pack(vars(flow))
                seed = shipment.seed()
                blobs = files_of(state, seed)
                experiment = shipment.experiment()
                message = Submission(run_id, experiment, state, seed)
            for notice in shipment.notices(experiment):
                say(notice)
            run = RemoteRun(run_id, self._client, self._trusted, (flow, experiment.bundle))
            try:
                self._send(message, Offer(run_id, None, list(blobs.values())), Path(folder), run)
            except KeyboardInterrupt:
                with suppress(ConvoyError):  # the Director may have stored it at that moment
                    self._client.stop(run_id, patience=1)
                raise
        adopt_run(flow, run)
        say(f"Run {run_id} {'resumed' if request.resume else 'submitted'}: {type(flow).__name__}")
        if request.blocking:
            self._wait_or_stop(run)
        return run

    def _send(
        self, message: Submission | Resumption, offer: Offer, folder: Path, run: RemoteRun
    ) -> None:
        """Upload the state's files and then make the request, for as long as that takes."""
        chunk = CHUNK

        async def send(connection: Connection) -> None:
            nonlocal chunk
            if offer.blobs:
                this_chunk = chunk
                chunk = smaller(chunk)  # for the next try, in case the link is too slow for this
                await upload(connection, offer, folder, SILENCE, this_chunk)
            if isinstance(message, Submission):
                await connection.ask(calls.SUBMIT, message, _STORING_SECONDS)
            else:
                resumed = await connection.ask(calls.RESUME, message, _STORING_SECONDS)
                run.display.shown = resumed.number - 1  # the user has seen what came before

        self._client.do(send, patience=None)

    @staticmethod
    def _wait_or_stop(run: RemoteRun) -> None:
        try:
            run.wait()
        except KeyboardInterrupt:
            say(f"Stopping run {run.id}. Press Ctrl+C again to leave it running.")
            run.stop()
            run.display.finish(run.info())
            # A new one, since the first one's long traceback would push the advice off the screen.
            raise KeyboardInterrupt from None

    def _sites_for(self, flow: FLSpec, request: RunRequest) -> list[str]:
        """The sites of the run to come. For a resume, also checks that the flow fits the run."""
        if request.resume:
            run = self._client.info(request.resume, patience=None)
            _require_next_step(type(flow), run)
            # A site that has enrolled since is not of this run.
            return list(run.sites if self._sites is None else self._sites)
        if self._sites is None:
            return [each.name for each in self._client.federation(patience=None).envoys]
        return self._sites

    def _terms(self, sites: list[str]) -> Terms:
        return Terms(
            sites,
            self.policy,
            self._type_rule,
            self._trusted,
            self.notebook_path,
            self._requirements,
            self._extras,
        )

    @cached_property
    def _client(self) -> Client:
        refuse_during_import("dials the Director")
        if self._director:
            return Client(self._director.identity())
        return Client(user_identity(self._identity_folder))


def _site_name(site: object) -> str:
    """The checked name of a site, which may also be given as a `Collaborator`."""
    return str(check_name(getattr(site, "name", site), "A site's name"))


def _require_next_step(flow_class: type[FLSpec], run: RunInfo) -> None:
    """Refuse to resume with a flow that lacks the run's next step.

    A worker would notice too, but by then the Director would have replaced the stored code, which
    may be the only copy that fits.
    """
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
    files: list[Path] | None  # the root certificate, the key and the certificate; None without TLS

    @classmethod
    def parse(cls, given: Mapping[str, Any], tls: bool | None) -> "_Director":
        file_keys = "cert_chain", "api_private_key", "api_cert"
        uses_tls = any(given.get(key) for key in file_keys) if tls is None else tls
        needed = ("director_node_fqdn", "director_port", *(file_keys if uses_tls else ()))
        if missing := [key for key in needed if not given.get(key)]:
            raise ValueError(f"The director= dict needs {', '.join(missing)}.")
        address = join_address(given["director_node_fqdn"], int(given["director_port"]))
        if not uses_tls:
            return cls(address, None)
        return cls(address, [Path(given[key]).expanduser().absolute() for key in file_keys])

    def identity(self) -> Identity:
        if self.files is None:
            return Identity(self.address, "user", None)
        return Identity(self.address, "", Credentials.read(*self.files))
