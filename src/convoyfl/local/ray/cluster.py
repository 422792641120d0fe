"""Connects to the running Ray cluster, or starts one that stays on this machine."""

import atexit
import importlib.util
import os
import shutil
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convoyfl.errors import ConvoyError

_HEAD_PATIENCE = 5.0
# A head speaks gRPC. So it answers this greeting with a frame whose fourth byte is this type.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"


def connect(dashboard_host: str | None, dashboard_port: int | None) -> str:
    """Connect unless Ray is connected already, and return a name for the connection.

    The name changes when Ray is shut down and started again, which ends all actors.
    """
    if importlib.util.find_spec("ray") is None:
        raise ConvoyError('backend="ray" needs Ray. Install it: pip install "convoyfl[ray]"')
    if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # sites often print alike, and each counts
        if _cluster_is_running():
            import ray

            ray.init()
        else:
            _start(dashboard_host, dashboard_port)
    context = sys.modules["ray"].get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def _cluster_is_running() -> bool:
    """Looks where `ray.init()` would. Ray cannot be asked: it reads its settings on import."""
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    if address := os.environ.get("RAY_ADDRESS"):
        return address != "local"
    try:
        return _answers(Path(folder, "ray", "ray_current_cluster").read_text().strip())
    except (OSError, ValueError):
        # The file outlives a cluster that was killed, and Ray would wait minutes for that one.
        return False


def _answers(address: str) -> bool:
    """Whether a cluster's head is at HOST:PORT. An open port is not enough: Redis uses the same."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), _HEAD_PATIENCE) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return True  # it would say nothing without a certificate
        connection.sendall(_HTTP2_GREETING)
        with connection.makefile("rb") as reply:
            return reply.read(4)[3:] == _HTTP2_SETTINGS


def _start(dashboard_host: str | None, dashboard_port: int | None) -> None:
    # Even with usage statistics off, Ray asks cloud metadata addresses which provider it runs on,
    # unless $HOME has this file. Its services get a home of their own, and workers the real one.
    home = tempfile.mkdtemp(prefix="convoy-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    token = os.environ.get("RAY_AUTH_TOKEN_PATH", f"{home}/.ray/auth_token")  # Ray makes it there
    options: dict[str, object] = {
        "include_dashboard": bool(dashboard_host or dashboard_port),
        "dashboard_host": dashboard_host or "127.0.0.1",
        "dashboard_port": dashboard_port,
        "runtime_env": {"env_vars": {"HOME": str(Path.home()), "RAY_AUTH_TOKEN_PATH": token}},
    }
    # Despite its name, this setting keeps Ray on loopback on Linux too. Ray reads it on import, so
    # after that it would reach only the services, and they would disagree with this process.
    loopback = {} if "ray" in sys.modules else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with _environment(HOME=home, PYTHONUSERBASE=site.getuserbase(), **loopback):
        import ray

        ray.init("local", **options)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    """Set environment variables for the processes that start within the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
