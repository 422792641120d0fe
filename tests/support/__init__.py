"""What tests on real processes share."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from convoyfl import ExperimentFailed

ROOT = Path(__file__).parents[2]


def until(condition, timeout=60, problem="the condition never came true"):
    """The condition's first true value. The timeout only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, problem
        time.sleep(0.01)
    return value


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def until_gone(pids):
    until(lambda: not any(map(is_alive, pids)))


def family(folder, name):
    """Waits for a "stubborn" step, and gives the pids of its worker, child and grandchild."""
    until((folder / f"family-{name}").exists)
    return [int(pid) for pid in (folder / f"family-{name}").read_text().split()]


def nodes(federation):
    return [node for node in (federation.director, *federation.envoys.values()) if node.is_running]


def workers(federation):
    return [each for node in nodes(federation) for each in psutil.Process(node.pid).children(True)]


def until_all_wait(federation):
    def all_wait():
        status = federation.runtime().status()
        return {status.director, *status.envoys.values()} == {"waiting"} and not workers(federation)

    until(all_wait)


def start(federation, flow, sites=None, **options):
    flow.runtime = federation.runtime(sites, **options)
    return flow.run(mode="async")


def finish(federation, flow, sites=None, **options):
    return start(federation, flow, sites, **options).wait(90)


def failure_of(federation, flow, sites=None, **options):
    with pytest.raises(ExperimentFailed) as caught:
        finish(federation, flow, sites, **options)
    return caught.value


def kinds(run):
    return [(failure.origin, failure.kind, failure.round) for failure in run.failures]


def command(*words):
    return [sys.executable, "-m", "convoyfl", *map(str, words)]


def convoy(*words, status=0, **options):
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=90, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def convoy_json(*words):
    return json.loads(convoy(*words, "--json"))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def python(*words, status=0, **options):
    line = [sys.executable, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def blocks(page):
    """Each fenced block's language, its text, and the file that the text before it names last."""
    parts = re.split(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    for before, language, text in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        yield language, text, re.findall(r"`(\w+\.(?:py|yaml))`", before)[-1:]


def paths_under(folder, pattern="*"):
    """Like `rglob`, which fails if a live node removes a folder in the middle of it."""
    paths = (Path(at, name) for at, folders, files in os.walk(folder) for name in folders + files)
    return [path for path in paths if path.match(pattern)]


def files_holding(folder, needle):
    found = []
    for path in paths_under(folder):
        with suppress(FileNotFoundError):  # a node may be tidying up
            found += [path] if path.is_file() and needle in path.read_bytes() else []
    return found


def disk_use(folder):
    total = 0
    for path in paths_under(folder):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total
