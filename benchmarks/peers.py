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
