"""A Ray cluster for tests, which stays on loopback and reports to nobody."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def quiet_environment(home):
    # Without this file in $HOME, Ray asks cloud metadata addresses which provider it runs on.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextmanager
def cluster(*nodes):
    """Each node is a dict of its resources. Sets RAY_ADDRESS, and leaves connecting to others."""
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in quiet_environment(home).items():
            patch.setenv(name, value)
        patch.setenv("TMPDIR", home)  # an actor that is killed cannot remove its own folder
        import ray
        from ray.cluster_utils import Cluster

        started = Cluster()
        try:
            for resources in nodes:
                started.add_node(include_dashboard=False, node_ip_address="127.0.0.1", **resources)
            patch.setenv("RAY_ADDRESS", started.address)
            yield started
        finally:
            ray.shutdown()
            started.shutdown()
