"""The other frameworks on the same workload, through the drivers in ../shared/peers."""

import json
import os
import subprocess
from pathlib import Path

DRIVER = Path(__file__).resolve().parents[2] / "shared" / "peers" / "run"


def measure(peer, mode, sites, megabytes, rounds, *options):
    subprocess.run([DRIVER, peer, "--help"], check=True, stdout=subprocess.DEVNULL)  # installs it
    # Peers listen beyond loopback, so they get a network of their own.
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolated += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    sizes = ["--sites", sites, "--megabytes", megabytes, "--rounds", rounds, "--mode", mode]
    line = [*isolated, DRIVER, peer, *map(str, sizes), *options]
    return json.loads(subprocess.check_output(line, text=True).splitlines()[-1])


def flower_average(count, tensors, length):
    """Seconds that Flower's own averaging takes, in the environment that its driver installed."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "fl-peers")
    python = Path(os.environ.get("PEER_VENVS", cache), "flwr", "bin", "python")
    subprocess.run([DRIVER, "flower", "--help"], check=True, stdout=subprocess.DEVNULL)
    code = (
        "import timeit, numpy; from flwr.server.strategy.aggregate import aggregate; "
        f"draw = lambda: numpy.random.default_rng().random({length}, 'f4'); "
        f"models = [([draw() for _ in range({tensors})], 1) for _ in range({count})]; "
        "print(min(timeit.repeat(lambda: aggregate(models), number=1, repeat=3)))"
    )
    return float(subprocess.check_output([python, "-c", code], env={"FLWR_TELEMETRY_ENABLED": "0"}))
