"""The time of everything else that users call."""

import io
import subprocess
import sys
import tempfile
import time
from contextlib import closing, redirect_stderr
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import peers
from benchmarks.flows import Averaging
from benchmarks.rounds import sites
from convoyfl import fedavg
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.core.director.recollection import Recollection
from convoyfl.director.journal import Journal
from convoyfl.testing import Federation


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def python(*words):
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def multiply_runs(folder, run, copies):
    """Copies of a real run's row, since 10,000 real runs would take an hour."""
    with closing(Journal(folder)) as journal, journal.transaction():
        state, summary = journal.run(run), journal.summaries(None)[run]
        for name in (f"copy-{index}" for index in range(copies)):
            copy = msgspec.structs.replace(state, id=name)
            journal.add_run(copy, None)
            journal.save_run(copy, msgspec.structs.replace(summary, id=name), Recollection())


def commands():
    figures = {
        "`import convoyfl`, with Python's start": seconds(python, "-c", "import convoyfl"),
        "the same, and the names of a flow": seconds(
            python, "-c", "from convoyfl import FLSpec, fedavg"
        ),
        "`convoy --help`": seconds(python, "-m", "convoyfl", "--help"),
    }
    started = time.perf_counter()
    with Federation(sites(4)) as federation, redirect_stderr(io.StringIO()):
        figures["`Federation` start-up, 4 sites"] = time.perf_counter() - started
        runtime = federation.runtime(["site-0"])

        def convoy(*words):
            return seconds(python, "-m", "convoyfl", *words, "--identity", federation.identity)

        def finished(megabytes, rounds):
            flow = Averaging(megabytes, rounds, federation.folder / "marks")
            flow.runtime = runtime
            return flow.run()

        small, large, long = finished(0.001, 1), finished(100, 1), finished(0.001, 10_000)
        figures["`convoy runs`, 3 runs"] = convoy("runs")
        federation.director.stop()
        multiply_runs(federation.director.folder, small.id, 9997)
        figures["the Director's start, 10,000 runs"] = seconds(federation.director.start)
        return figures | {
            "`convoy runs`, 10,000 runs": convoy("runs"),
            "`convoy status`, 10,000 rounds": convoy("status", long.id),
            "`convoy logs`, 10,000 rounds": convoy("logs", long.id),
            "`attach`, 10,000 rounds": seconds(runtime.attach, long.id),
            "`run.state()`, 1 KB": seconds(small.state),
            "`run.state()`, 100 MB": seconds(large.state),
        }


def library():
    generator, figures = np.random.default_rng(0), {}
    for label, count, tensors, length in [
        ("4 x 100 MB", 4, 16, 1_562_500),
        ("1,000 x 1 KB", 1000, 16, 16),
        ("20 x 300 tensors of 40 KB", 20, 300, 10_000),
    ]:
        models = [
            [generator.random(length, np.float32) for _ in range(tensors)] for _ in range(count)
        ]
        figures[f"`fedavg`, {label}"] = min(seconds(fedavg, models) for _ in range(3))
        if peers.DRIVER.exists():
            figures[f"Flower's `aggregate`, {label}"] = peers.flower_average(count, tensors, length)
    vocabulary = Vocabulary(__name__, lambda module: False)
    for count in (100_000, 1_000_000):
        state = {"rows": [{"id": index, "score": index / 3} for index in range(count)]}
        with tempfile.TemporaryDirectory() as folder:
            blob_store = BlobStore(Path(folder))
            figures[f"encoding {count:,} small dicts"] = seconds(
                pack, state, blob_store, vocabulary
            )
            packed = pack(state, blob_store, vocabulary)
            figures[f"decoding {count:,} small dicts"] = seconds(
                load, packed, blob_store, vocabulary
            )
    return figures


def measure():
    return commands() | library()
