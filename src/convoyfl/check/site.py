"""The checks. None of them disturbs an Envoy that is running on the same folder."""

import asyncio
import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct

from convoyfl.check.worker import try_worker
from convoyfl.codec.grammar import FLOW_MODULE
from convoyfl.codec.guard import Guard, UnknownType
from convoyfl.errors import ConvoyError
from convoyfl.linux import processes, require_linux
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.protocol.messages import Empty, TypeRule, encode
from convoyfl.text import bounded, duration, listing, size
from convoyfl.transport import calls, certificates
from convoyfl.transport.connection import connect
from convoyfl.transport.dialling import ProxyFault, open_socket
from convoyfl.transport.identity import Identity, split_address
from convoyfl.transport.proxy import Proxy, proxy_for

_PATIENCE = 10.0
_PROXY_ADVICE = "If this network has a proxy, name it in the setting `proxy` or in HTTPS_PROXY"
_WORKER_PATIENCE = 120.0  # a first start from a network drive is slow
_CLOCK_OFF = 60.0  # from here on, logs are hard to match
_LITTLE_ROOM = 1e9  # bytes: with less, the check warns
_NO_ROOM = 32e6  # with less, it fails


class Finding(Struct, frozen=True):
    """The outcome of one check. Unless it is ok, its text says what to do."""

    check: str
    verdict: Literal["ok", "warning", "failed", "skipped"]
    text: str
    detail: str = ""


def check_site(
    folder: Path,
    identity: Identity,
    private: PrivateSource,
    timeout: float,
    rule: TypeRule | None = None,
) -> Iterator[Finding]:
    """All the checks, each as soon as it is done. `timeout` is for loading the private data."""
    unchecked = ["name lookup", "connection", "certificates", "clock"]
    for finding in _way_to_the_director(identity):
        unchecked.remove(finding.check)
        yield finding
        if finding.verdict == "failed":
            break
    yield from (Finding(name, "skipped", "It needs the check above.") for name in unchecked)
    yield check_disk(folder)
    yield check_worker(folder, identity.name)
    if rule:
        yield check_type_names(rule)
    yield check_private_attributes(identity.name, private, timeout)


def _way_to_the_director(identity: Identity) -> Iterator[Finding]:
    """Each check needs those before it to have passed."""
    try:
        proxy = proxy_for(identity)
    except ConvoyError as error:
        yield Finding("name lookup", "failed", str(error))
        return
    yield _name_lookup(identity.address, proxy)
    yield _connection(identity.address, proxy)
    try:
        offset = asyncio.run(_clock_offset(identity))
    except (ConvoyError, PermissionError) as error:
        yield Finding("certificates", "failed", str(error))
        return
    assert identity.credentials
    own = certificates.read(identity.credentials.certificate)
    text = f"The Director accepts {identity.name} until {own.expires:%Y-%m-%d}."
    if own.renew_from < datetime.now(UTC):
        yield Finding("certificates", "warning", f"{text} Start the Envoy, which renews it.")
    else:
        yield Finding("certificates", "ok", text)
    yield check_clock(offset)


def _name_lookup(address: str, proxy: Proxy | None) -> Finding:
    """Behind a proxy only its name is needed here, and the Director's may well be unknown."""
    director, _ = split_address(address)
    host = proxy.host if proxy else director
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        if proxy:
            cure = f"Check this machine's DNS, and the name of {proxy}"
        else:
            cure = f"Check this machine's DNS, and director_host if it is set. {_PROXY_ADVICE}"
        return Finding("name lookup", "failed", f"{host} was not found ({error}). {cure}.")
    addresses = listing(dict.fromkeys(each[0] for *_, each in found))
    if proxy:
        return Finding("name lookup", "ok", f"The proxy is {addresses}, and looks up {director}.")
    return Finding("name lookup", "ok", f"{host} is {addresses}.")


def _connection(address: str, proxy: Proxy | None) -> Finding:
    host, port = split_address(address)
    try:
        open_socket(address, proxy, _PATIENCE).close()
    except ProxyFault as fault:
        return Finding("connection", "failed", f"There is no way through {proxy}: {fault}.")
    except ConnectionRefusedError:
        cure = "Ask whether the Director is running, and on that port"
        return Finding("connection", "failed", f"Port {port} refuses connections. {cure}.")
    except OSError as error:
        cure = f"Have the firewall let TCP out to {host}, port {port}. {_PROXY_ADVICE}"
        return Finding("connection", "failed", f"Port {port} does not answer ({error}). {cure}.")
    way = f" through {proxy}" if proxy else ""
    return Finding("connection", "ok", f"Port {port} takes connections{way}.")


async def _clock_offset(identity: Identity) -> float:
    """Seconds by which our clock is ahead. Any answer shows that our certificate is accepted."""
    async with connect(identity, _PATIENCE) as connection:
        before = time.time()
        theirs: float = (await connection.ask(calls.GET_TIME, Empty(), _PATIENCE)).time
        return (before + time.time()) / 2 - theirs


def check_clock(offset: float) -> Finding:
    if abs(offset) < _CLOCK_OFF:
        return Finding("clock", "ok", f"It differs from the Director's by {duration(abs(offset))}.")
    return Finding(
        "clock",
        "warning",
        f"It is {duration(abs(offset))} {'ahead of' if offset > 0 else 'behind'} the Director's. "
        "Turn on time synchronisation, or its logs will be hard to match with the others.",
    )


def check_disk(folder: Path) -> Finding:
    """Whether the folder can be written, and has room."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"!")
            os.fsync(file.fileno())
    except OSError as error:
        cure = "Make room, or give it to the user that runs the Envoy"
        return Finding("disk", "failed", f"{folder} cannot be written: {error.strerror}. {cure}.")
    free = shutil.disk_usage(folder).free
    if free >= _LITTLE_ROOM:
        return Finding("disk", "ok", f"{size(free)} are free.")
    text = f"Only {size(free)} are free in {folder}. Make room for a few copies of the model."
    return Finding("disk", "failed" if free < _NO_ROOM else "warning", text)


def check_worker(folder: Path, site: str, timeout: float = _WORKER_PATIENCE) -> Finding:
    """Whether a run's worker can start here, and load a flow."""
    started = time.monotonic()
    try:
        require_linux("A worker")
        failure = asyncio.run(try_worker(folder, site, timeout))
    except ConvoyError as error:
        return Finding("worker", "failed", str(error))
    except OSError as error:
        cure = (
            f"See that this user may write in {folder} and {tempfile.gettempdir()}, and is not at "
            "its limit of processes or open files"
        )
        return Finding("worker", "failed", f"It could not be started: {error}. {cure}.")
    if failure is None:
        took = duration(time.monotonic() - started)
        return Finding("worker", "ok", f"One started in {took}, with {sys.executable}.")
    cure = (
        f"Mend what is named below. A worker runs {sys.executable} in an empty folder, so convoyfl "
        "must be installed for that Python, and PYTHONPATH may hold only absolute paths"
    )
    return Finding("worker", "failed", f"It fails, and so would every run. {cure}.", failure)


def check_type_names(rule: TypeRule) -> Finding:
    """Whether the rule's types exist. A misspelt one would prohibit nothing."""
    names = [*(rule.allowed or ()), *(rule.prohibited or ())]
    for module in {name.rpartition(".")[0] for name in names} - {"", "__main__"}:
        with suppress(ImportError):  # a rule may name what only some flow will bring
            importlib.import_module(module)
    try:
        Guard([rule], FLOW_MODULE).check_names(names)
    except UnknownType as error:
        return Finding("data types", "failed", str(error))
    return Finding(
        "data types", "ok", f"No name is misspelt: {listing(names) or 'there are none'}."
    )


def check_private_attributes(site: str, source: PrivateSource, timeout: float) -> Finding:
    """Load them in a process of its own. Only their names and types are shown."""
    name = "private attributes"
    if not (source.function or source.mapping or source.pickled):
        cure = f"Name a callable under `{site}:` in envoy.yaml"
        return Finding(name, "warning", f"None are configured, so steps find no data. {cure}.")
    # In an empty folder, as a worker is, so that a relative path fails here as it would there.
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile() as output:
        result = Path(empty, "attributes.json")
        started = time.monotonic()
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "convoyfl.check.trial", site, result],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=empty,
            start_new_session=True,
        ) as child:
            try:
                child.communicate(encode(source), timeout)
            except subprocess.TimeoutExpired:
                cure = "Find what it waits for, or give a longer --timeout"
                return Finding(name, "failed", f"Loading took over {duration(timeout)}. {cure}.")
            finally:
                processes.kill_group(child.pid)
        if result.exists():
            types = json.loads(result.read_text())
            found = listing((f"{attribute}: {kind}" for attribute, kind in types.items()), 20)
            took = duration(time.monotonic() - started)
            return Finding(name, "ok", f"Loaded in {took}: {found or 'an empty dict'}.")
        output.seek(0)
        printed = bounded(output.read().decode(errors="replace").rstrip())
    text = "They could not be loaded."
    if child.returncode < 0:
        text = f"Loading them crashed the process ({signal.strsignal(-child.returncode)})."
    if "FileNotFoundError" in printed:
        text += " Workers run in a folder of their own, so give files by absolute path."
    return Finding(name, "failed", text, printed)
