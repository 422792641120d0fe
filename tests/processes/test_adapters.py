"""A new library is one adapter, and an adapter is loaded only with its library.

Each test has processes of its own, since the registry and the imports belong to a whole process.
"""

import os
import pickle
import subprocess
import sys
import textwrap

from support import ROOT, write
from support.lives import Site

from convoyfl.codec.blob_store import BlobStore
from convoyfl.recovery.record import Record

TOY = ROOT / "tests" / "flows" / "toy" / "site-packages"  # so that it counts as installed

CODEC = """
import sys
from pathlib import Path
from convoyfl import fedavg
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.copying import copy_state
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard
from convoyfl.codec.refusal import Refused
store = BlobStore(Path.cwd(), at_node=False)
from convoyfl.codec.vocabulary import Vocabulary
words = Vocabulary("__main__", lambda module: False)
"""


def printed(folder, script, preamble=CODEC):
    done = subprocess.run(
        [sys.executable, "-c", preamble + textwrap.dedent(script)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(TOY)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_one_adapter_has_a_librarys_values_sent_copied_averaged_and_guarded(tmp_path):
    script = """
        from toy_library import Model, Vector
        first, second = Model(Vector([1, 2])), Model(Vector([5, 6]))
        guard = Guard([], "__main__")
        guard.protect({"rows": second.weights})
        for make in (
            lambda: load(pack({"x": first}, store, words), store, words)["x"],
            lambda: copy_state({"x": first})["x"],
            lambda: fedavg([first, second], [3, 1]),
            lambda: fedavg(iter([first, second])),
            lambda: guard.check(Vector(second.weights.numbers[1:]), False) or first,
        ):
            try:
                made = make()
                print(made.weights.numbers.tolist(), made.weights.numbers is first.weights.numbers)
            except (Refused, TypeError) as error:
                print("a view" if "slice or view" in str(error) else "refused")
    """
    assert printed(tmp_path, script) == [*["refused"] * 4, "[1.0, 2.0] True"]
    assert printed(tmp_path, script, "import toy_registry" + CODEC) == [
        "[1.0, 2.0] False",
        "[1.0, 2.0] False",
        "[2.0, 3.0] False",
        "[3.0, 4.0] False",
        "a view",
    ]


def test_one_adapter_has_a_librarys_values_generator_and_switches_restored(tmp_path):
    write(
        tmp_path / "code" / "study.py",
        """
        import toy_registry
        build = dict
        def step(flow):
            import toy_library as toy  # late, so that a restart meets its names before itself
            kept = getattr(flow, "_kept", None) or toy.Vector([0])
            flow._kept = toy.Vector(kept.numbers + toy.settings["step"])
            toy.settings["step"] *= 10
            return flow._kept.numbers.item(), toy.draw()
        """,
    )
    site = Site(tmp_path, "study", [tmp_path / "code", TOY])
    undisturbed = site.live([1, 2, 3]).outputs
    assert [total for total, _ in undisturbed] == [1, 11, 111]
    assert site.restarted_after_each([1, 2, 3]) == undisturbed
    assert site.live([1], seed=b"another run").outputs[0] != undisturbed[0]


def test_no_adapter_or_library_is_imported_until_a_state_needs_it(tmp_path):
    report = """
        adapters = [name for name in sys.modules if name.startswith("convoyfl.frameworks.")]
        print(sorted(name.split(".")[2] for name in adapters))
        print("pandas" in sys.modules)
    """
    sender = """
        import pickle, numpy
        values = copy_state({"x": fedavg([[numpy.ones(2)]]), "y": range(2), "z": numpy.int8(1)})
        load(pack(values, store, words), store, words)
    """
    assert printed(tmp_path, sender + report) == ["['numpy', 'python']", "False"]
    send = """
        import pickle, pandas
        index = pandas.MultiIndex.from_tuples([(1, 2)])
        Path("sent").write_bytes(pickle.dumps(pack({"x": index}, store, words)))
    """
    receive = """
        import pickle
        print(load(pickle.loads(Path("sent").read_bytes()), store, words)["x"].tolist())
    """
    printed(tmp_path, send)
    assert printed(tmp_path, receive) == ["[(1, 2)]"]


def test_own_state_names_no_module_of_ours(tmp_path):
    write(
        tmp_path / "code" / "study.py",
        """
        import convoyfl
        from convoyfl import Failure, Inputs, fedavg
        def build():
            return {"tools": [fedavg]}
        def step(flow):
            if flow.round == 1:
                flow.tools.append(convoyfl.rebuilt)
                flow._inputs = Inputs([1], {"b": Failure("b", "lost", None, 1, "")})
                flow._view = type(flow.runtime)(["z"])
            is_same = flow.tools == [fedavg, convoyfl.rebuilt]
            return is_same, flow._inputs.absent["b"].kind, flow._view.collaborators
        """,
    )
    site = Site(tmp_path, "study", [tmp_path / "code"])
    saved = site.live([1]).saved
    assert site.live([2], saved).outputs == [(True, "lost", ["z"])]
    record = Record(saved.graph, BlobStore(site.blobs, at_node=False))
    content = pickle.dumps([[*record.script], vars(record.progress), vars(record.origin())])
    assert b"Inputs" in content and b"convoyfl." not in content


def test_rebuilt_and_the_adapters_need_nothing_that_only_linux_has_at_import(tmp_path):
    script = """
        import sys
        sys.modules["fcntl"] = None
        from convoyfl import fedavg, rebuilt
        import convoyfl.frameworks.numpy
        print(rebuilt(int, "3"), fedavg([1, 3]))
    """
    assert printed(tmp_path, script, preamble="") == ["3 2.0"]
