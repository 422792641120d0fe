"""The metrics that the Director and the Envoys have in common."""

import shutil
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, Info, ProcessCollector

from convoyfl.version import __version__

# From a toy model's round to a night's training.
SECONDS_BUCKETS = (0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600)


def node_registry(role: str, folder: Path) -> CollectorRegistry:
    """A registry with the process's use, its release and its free disk, for a node to add to."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    build = Info("convoy_build", "The node's role and release.", registry=registry)
    build.info({"role": role, "version": __version__})
    free = Gauge("convoy_disk_free_bytes", "Room on the disk of the node's DIR.", registry=registry)
    free.set_function(lambda: shutil.disk_usage(folder).free)
    return registry
