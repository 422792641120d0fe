"""The commands that set up and run the Director and the Envoys."""

import asyncio
import hashlib
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from convoyfl.cli.output import show_audit, start_logging
from convoyfl.disk.files import make_private, write_private
from convoyfl.errors import AGGREGATOR, ConvoyError, Unreachable
from convoyfl.linux import tuning
from convoyfl.node import background
from convoyfl.node.settings import ConfigFile, DirectorSettings, EnvoySettings
from convoyfl.text import check_name, nearest_run, printable
from convoyfl.transport.identity import (
    CARD,
    Credentials,
    Identity,
    is_loopback,
    join_address,
    require_loopback,
    split_address,
)

_STATE_WITHOUT_DIR = ".convoy"
_USED_INVITATION = "invitation.sha256"


def init(options: Namespace) -> None:
    from convoyfl.director.members import Home

    if options.if_new and (options.dir / "address").exists():
        address = Home.open(options.dir).address
        if address != options.address:
            raise ConvoyError(
                f"{options.dir} was set up for {address}, which its sites dial, and not for "
                f"{options.address}. Keep that address, or start again with an empty folder."
            )
        print(f"{options.dir} is already set up.")
        return
    Home.create(options.dir, options.address)
    print(f"Made a Director for {options.address}. Start it: convoy director start {options.dir}")


def invite(options: Namespace) -> None:
    from convoyfl.director.members import Home

    if not options.out.parent.is_dir():
        raise ConvoyError(f"There is no folder {options.out.parent} to write the invitation in.")
    Home.open(options.dir).invite(options.name, options.role, options.out, options.hours)
    print(
        f"Wrote {options.out}. It works once, for {options.hours:g} hours. Send it to "
        f"{options.name} as you would a password; they run: convoy join {options.out.name} DIR"
    )


def revoke(options: Namespace) -> None:
    from convoyfl.director import members

    members.revoke(options.dir, options.name)
    print(f"{options.name} is revoked.")


def accept(options: Namespace) -> None:
    from convoyfl.director.journal import require_sound
    from convoyfl.director.members import open_journal

    run = options.run
    with closing(open_journal(options.dir)) as journal:
        state = journal.run(run)
        if state is None:
            hint = nearest_run(run, journal.run_ids(None)) or " `convoy runs` lists them."
            raise ConvoyError(f"There is no run {run!r}.{hint}")
        if require_sound(state).status == "completed":
            raise ConvoyError(f"Run {run} is over, so there is nothing to accept.")
        journal.accept_new_data(run, [state.own] if state.own else [])
    print(
        f"The aggregator of run {run} may go on with the data that it next loads. If the run has "
        f"failed, its owner resumes it: convoy resume {run}"
    )
    if state.failure and state.failure.origin != AGGREGATOR:
        print(
            f"It failed at {state.failure.origin}, though. Only that site's operator can accept "
            f"the site's data: convoy envoy accept DIR {run}"
        )


def audit(options: Namespace) -> None:
    from convoyfl.director.members import open_journal

    with closing(open_journal(options.dir)) as journal:
        show_audit(options, journal.audit_trail())


def join(options: Namespace) -> None:
    from convoyfl.transport import enrolment

    may_stay = options.if_new and (options.dir / CARD).exists()
    used = options.dir / _USED_INVITATION
    if may_stay and _fingerprint(options.file) in (None, used.exists() and used.read_bytes()):
        print(f"{options.dir} has already joined.")
        return
    try:
        card = asyncio.run(enrolment.join(options.file, options.dir))
    except (PermissionError, Unreachable) as error:
        if not may_stay:
            raise
        # A spent invitation, or a Director that is away, must not keep a member from starting.
        print(printable(f"{options.dir} keeps the identity that it has. {error}"))
        return
    write_private(used, _fingerprint(options.file) or b"")
    if card.role == "envoy":
        print(f"Joined as the site {card.name}. Start it: convoy envoy start {options.dir}")
    else:
        print(f'Joined as {card.name}. Use it: FederatedRuntime(identity="{options.dir}")')


def _fingerprint(path: Path) -> bytes | None:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode() if path.is_file() else None


def start_director(options: Namespace) -> None:
    from convoyfl.director.members import Home
    from convoyfl.director.server import DirectorPlan, serve

    config = read_config(options, "director.yaml", "director.yaml")
    settings, credentials = config.settings(DirectorSettings), _own_credentials(options, config)
    trust: Home | Credentials | None = credentials
    if options.dir:
        folder = work_root = options.dir
        trust = Home.open(folder)
        host, port = split_address(trust.address)
        host = settings.listen_host or (host if is_loopback(host) else "::")
    else:
        work_root = Path.cwd()
        folder = make_private(work_root / _STATE_WITHOUT_DIR / "director")
        host, port = settings.listen_host or "localhost", 50051
        if trust is None:
            require_loopback(host)
    listen = join_address(host, settings.listen_port or port)
    plan = DirectorPlan(
        folder, work_root, listen, trust, settings, config.private_source(AGGREGATOR)
    )
    _run(options, lambda on_ready: serve(plan, on_ready))


def start_envoy(options: Namespace) -> None:
    from convoyfl.envoy.plan import EnvoyPlan
    from convoyfl.envoy.server import serve

    config = read_config(options, "envoy.yaml", "envoy_config.yaml")
    settings, credentials = config.settings(EnvoySettings), _own_credentials(options, config)
    if options.dir:
        folder = work_root = options.dir
        identity = site_identity(folder, settings)
        if options.envoy_name not in (None, identity.name):
            options.usage_error(f"the name comes from the certificate, and is {identity.name}")
    else:
        if options.envoy_name is None:
            options.usage_error("give the DIR that `convoy join` made, or -n NAME")
        if not (settings.director_host and settings.director_port):
            raise ConvoyError("The Envoy's settings need director_host and director_port.")
        address = join_address(settings.director_host, settings.director_port)
        identity = Identity(address, check_name(options.envoy_name), credentials)
        work_root = Path.cwd()
        folder = make_private(work_root / _STATE_WITHOUT_DIR / "envoys" / identity.name)
    plan = EnvoyPlan(folder, work_root, identity, settings, config.private_source(identity.name))
    _run(options, lambda on_ready: serve(plan, on_ready))


def site_identity(folder: Path, settings: EnvoySettings) -> Identity:
    identity = Identity.load(folder)
    if identity.role != "envoy":
        raise PermissionError(
            f"{folder} holds the identity of a user, {identity.name}. An Envoy needs an "
            "invitation with --role envoy."
        )
    host, port = split_address(identity.address)
    identity.address = join_address(settings.director_host or host, settings.director_port or port)
    return identity


def read_config(options: Namespace, in_dir: str, in_start_folder: str) -> ConfigFile:
    """Also starts the log, in the format that the settings ask for."""
    default = options.dir / in_dir if options.dir else Path(in_start_folder)
    if not (options.config or options.dir or default.exists()):
        options.usage_error("give DIR, or -c FILE")
    config = ConfigFile(options.config or (default if default.exists() else None))
    start_logging(options.log_level, as_json=config.log_format() == "json")
    return config


def _own_credentials(options: Namespace, config: ConfigFile) -> Credentials | None:
    flags = options.root_cert_path, options.private_key_path, options.public_cert_path
    if options.dir:
        if any(flags) or not options.tls:
            options.usage_error(
                "DIR has its own certificates, so leave out either it or the TLS flags"
            )
        return None
    if not options.tls:
        return None
    root, key, certificate = (
        flag or path for flag, path in zip(flags, config.tls_files(), strict=True)
    )
    if not (root and key and certificate):
        options.usage_error(
            "TLS needs -rc, -pk and -oc. Or give a DIR, or on localhost --disable-tls"
        )
    return Credentials.read(root, key, certificate)  # type: ignore[arg-type]


def _run(
    options: Namespace, serve: Callable[[Callable[[], None]], Coroutine[Any, Any, None]]
) -> None:
    """Serve until SIGTERM or Ctrl+C, or until the process that gave --parent-fd has gone.

    A fault in the background stops the node too, with status 1.
    """
    tuning.allow_many_files()
    tuning.share_one_heap()

    def on_ready() -> None:
        if options.parent_fd is not None:
            os.write(options.parent_fd, b"!")

    log = logging.getLogger("convoyfl")
    faults: list[BaseException] = []

    def log_fault(error: BaseException) -> None:
        """Through the log, whose reader may take nothing but JSON."""
        if error in faults:
            return
        faults.append(error)
        if isinstance(error, ConvoyError | OSError):
            log.critical(str(error))
        else:
            text = f"Stopping after an internal error, {error!r}. Start the node again to go on."
            log.critical(text, exc_info=error)

    async def until_stopped() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(serve(on_ready))

        def on_fault(error: BaseException) -> None:
            log_fault(error)
            stop()

        def stop() -> None:
            if options.parent_fd is not None:
                loop.remove_reader(options.parent_fd)
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop)
        if options.parent_fd is not None:
            loop.add_reader(
                options.parent_fd, stop
            )  # a pipe's write end wakes when its reader closes
        with background.watched(on_fault), suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(until_stopped())
    except Exception as error:
        log_fault(error)
    if faults:
        sys.exit(1)
    log.info("Stopped. Unfinished runs go on at the next start.")
