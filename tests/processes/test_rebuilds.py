"""What the imports and the callable build after a restart is what they first built."""

import time

import numpy as np
import pytest
from flows import kept
from support import until, write
from support.lives import Site

from convoyfl.errors import StorageError
from convoyfl.protocol.messages import files_of


@pytest.fixture
def site(tmp_path):
    """Makes one from the source of its module, and can edit that later."""
    made = Site(tmp_path, "study", [tmp_path / "code"])

    def with_source(source, **others):
        for name, text in {"study": source, **others}.items():
            write(tmp_path / "code" / f"{name}.py", text)
        return made

    return with_source


def test_what_is_left_to_chance_is_repeated_and_yet_differs_between_runs(site):
    unseeded = site("""
        from flows.kept import UNSEEDED
        AT_THE_TOP = {name: draw() for name, draw in UNSEEDED.items()}
        def build():
            return {"drawn": {name: draw() for name, draw in UNSEEDED.items()}}
        def step(flow):
            return [*AT_THE_TOP.values(), *flow.drawn.values()]
    """)
    first = unseeded.live([1])
    assert unseeded.live([2], first.saved, seed=b"ignored").outputs == first.outputs
    values = [*first.outputs[0], *unseeded.live([1], seed=b"another run").outputs[0]]
    assert len(set(values)) == 4 * len(kept.UNSEEDED)


def test_entropy_that_a_step_asks_for_is_the_systems_own(site):
    drawing = site("""
        from os import urandom  # bound while the stand-in is in place
        import numpy as np
        build = dict
        def step(flow):
            return urandom(16), np.random.default_rng().random()
    """)
    (first,), (second,) = drawing.live([1]).outputs, drawing.live([1]).outputs
    assert not set(first) & set(second)


def test_names_and_times_that_the_top_level_computes_stay_as_they_were(site):
    stamped = site("""
        import os, tempfile, time
        from datetime import datetime
        NAME = f"run-{time.time_ns()}"
        STARTED = datetime.now()
        CONFIG = {"run": datetime.now().isoformat(), "load_seconds": time.time() % 1}
        UNUSED = [time.time_ns()]
        class Settings:
            out = f"out-{os.getpid()}"
        def build():
            clock = {"start": time.perf_counter()}
            return {"log": f"{NAME}.log", "clock": clock, "scratch": tempfile.mkdtemp()}
        def step(flow):
            return NAME, STARTED, CONFIG, Settings.out, flow.log, flow.clock
    """)
    first = stamped.live([1])
    ended = time.time()
    until(lambda: time.time() > ended + 2)  # past the slack with which a time counts as recent
    assert stamped.live([2], first.saved).outputs == first.outputs


LOADERS = {
    "array": "np.loadtxt(PATH)",
    "read-only array": "np.frombuffer(np.loadtxt(PATH).tobytes())",
    "list": "open(PATH).read().split()",
    "set": "set(open(PATH).read().split())",
    "rows": "[{'value': line} for line in open(PATH)]",
    "number": "float(np.loadtxt(PATH).mean())",
    "frame": "pd.read_csv(PATH)",
    "loader": "DataLoader(TensorDataset(torch.tensor(np.loadtxt(PATH))))",
    "open file": "open(PATH)",
    "names in a loader": "DataLoader([f'2023-01-0{int(n)}' for n in np.loadtxt(PATH)])",
    "closure": "(lambda rows: lambda: rows)(np.loadtxt(PATH))",
}


@pytest.mark.parametrize("loader", LOADERS)
def test_data_that_has_changed_fails_the_restart_by_name(site, tmp_path, loader):
    np.savetxt(tmp_path / "rows", [1, 2, 3])
    loading = site(f"""
        import numpy as np, pandas as pd, torch
        from torch.utils.data import DataLoader, TensorDataset
        PATH = {str(tmp_path / "rows")!r}
        def build():
            return {{"steady": np.ones(3), "rows": {LOADERS[loader]}}}
        def step(flow):
            pass
    """)
    saved = loading.live([2], loading.live([1]).saved).saved
    np.savetxt(tmp_path / "rows", [1, 2, 4])
    with pytest.raises(StorageError, match=r"and self\.rows came out differently.*convoy accept"):
        loading.live([3], saved)


def test_accepted_data_is_used_and_what_steps_changed_is_kept(site, tmp_path):
    path = write(tmp_path / "rows", "1 2 3")
    loading = site(f"""
        import random
        class Rows:
            def __init__(self):
                self.rows = open({str(path)!r}).read().split()
                self.count, self.passes, self.chance = len(self.rows), 0, random.Random(1)
        def build():
            return {{"data": Rows()}}
        def step(flow):
            flow.data.passes += 1
            return flow.data.rows, flow.data.count, flow.data.passes, flow.data.chance.random()
    """)
    calm = loading.live([1, 2, 3])
    path.write_text("1 2 3 4")
    accepted = loading.live([2], calm.states[0], accepted_build="")
    assert accepted.outputs == [(list("1234"), 4, 2, calm.outputs[1][3])]
    assert accepted.saved.build != calm.saved.build, "the acceptance would cover later changes"
    assert loading.live([3], accepted.saved).outputs == [(list("1234"), 4, 3, calm.outputs[2][3])]
    path.write_text("5")
    with pytest.raises(StorageError, match=r"self\.data came out differently"):
        loading.live([3], accepted.saved)


def test_a_global_that_only_a_lambda_or_another_module_names_is_checked_too(site, tmp_path):
    path = write(tmp_path / "rows", "1")
    loading = site(
        f"""
        TABLE = open({str(path)!r}).readlines()
        FEATURES = {{"table": lambda: TABLE}}
        build = dict
        def step(flow):
            import data
            return data.ROWS, FEATURES["table"]()
        """,
        data=f"ROWS = open({str(path)!r}).read()",
    )
    saved = loading.live([1]).saved
    path.write_text("2")
    with pytest.raises(StorageError, match=r"global TABLE, the global data\.ROWS came out"):
        loading.live([2], saved)


def test_data_that_is_read_back_from_a_cache_is_the_same_data(site):
    caching = site("""
        import os, numpy as np, pandas as pd
        def build():
            if os.path.exists("rows.npy"):
                return {"rows": np.load("rows.npy"), "frame": pd.read_csv("frame.csv")}
            rows = np.arange(20.0).reshape(4, 5)[:, 1:3]
            frame = pd.DataFrame(rows, columns=["a", "b"])
            np.save("rows.npy", rows)
            frame.to_csv("frame.csv", index=False)
            return {"rows": rows, "frame": frame.copy()}
        def step(flow):
            return flow.rows.sum() + flow.frame.a.sum()
    """)
    assert caching.restarted_after_each([1, 2]) == [106, 106]


def test_memory_that_was_never_set_and_then_written_need_not_be_built_alike(site):
    replaying = site("""
        import numpy as np, time
        def build():
            return {"buffer": np.full(9, time.time_ns() % 1000.003)}  # as np.empty may leave it
        def step(flow):
            flow.buffer[flow.round] = 1
            return flow.buffer.tolist()
    """)
    calm = replaying.live([1, 2])
    assert replaying.live([2], calm.states[0]).outputs == calm.outputs[1:]


COUNTING = """
    import random
    RATE, CALLS, CHANCE = {rate}, 0, random.Random(1)
    {extra}
    class Settings:
        size, uses = {rate}, 0
    build = dict
    def helper({first}rate={rate}, seen=[]):
        helper.calls = len(seen)
        seen.append(1)
        return rate, helper.calls
    def step(flow):
        assert helper() == (RATE, flow.round - 1)
        global CALLS
        CALLS += 1
        Settings.uses += 1
        return RATE, Settings.size, CALLS, Settings.uses, CHANCE.random()
"""


def test_edited_code_has_its_new_constants_and_the_old_state(site):
    calm = site(COUNTING.format(first="", rate=1, extra="GONE = [random.Random()]")).live([1, 2])
    edited = site(COUNTING.format(first="new=[], ", rate=5, extra="ADDED = {}"))
    life = edited.live([2], calm.states[0], source="second")
    assert life.outputs == [(5, 5, 2, 2, calm.outputs[1][-1])]


def test_a_module_that_a_step_imports_has_its_state_brought_back(site):
    late = site(
        """
        build = dict
        def step(flow):
            if flow.round > 1:
                import helper
                return helper.draw()
        """,
        helper="""
        import numpy as np
        OFFSET, CHANCE, CALLS = np.random.rand(), np.random.default_rng(), []
        def draw():
            CALLS.append(1)
            return OFFSET, CHANCE.random(), len(CALLS), np.random.rand()
        """,
    )
    assert late.restarted_after_each([1, 2, 3, 4]) == late.live([1, 2, 3, 4]).outputs


def test_an_installed_loader_is_the_operators_own(tmp_path):
    source = """
        class Feed:
            position = 0
        FEED = Feed()
        def build():
            return {"feed": FEED}
        def step(flow):
            flow.feed.position += 1
            return flow.feed.position
    """
    folder = write(tmp_path / "site-packages" / "hospital.py", source).parent
    site = Site(tmp_path, "hospital", [folder])
    site.flows_module = "another"
    first = site.live([1], loader="hospital.build")
    assert site.live([2], first.saved, loader="hospital.build").outputs == [2]


def test_a_new_object_may_leave_its_handle_out_of_a_copy(site):
    reconnecting = site("""
        from concurrent.futures import ThreadPoolExecutor
        class Client:
            pool, calls = None, 0
            def __getstate__(self):
                return {"calls": self.calls}
        build = dict
        def step(flow):
            client = flow._client = getattr(flow, "_client", Client())
            client.pool = client.pool or ThreadPoolExecutor(1)
            client.calls += 1
            return client.calls
    """)
    assert reconnecting.restarted_after_each([1, 2, 3]) == [1, 2, 3]


def test_switches_that_a_step_sets_stay_set(site):
    switching = site("""
        import os, numpy as np, torch
        build = dict
        def step(flow):
            if flow.round == 1:
                torch.set_default_dtype(torch.float64)
                torch.use_deterministic_algorithms(True)
                np.seterr(divide="raise")
                os.environ["MODE"] = "strict"
            return (
                torch.ones(1).element_size(), torch.are_deterministic_algorithms_enabled(),
                np.geterr()["divide"], os.environ.get("MODE"),
            )
    """)
    assert switching.restarted_after_each([1, 2]) == [(8, True, "raise", "strict")] * 2


def test_links_to_the_flow_and_into_the_build_survive(site):
    linked = site("""
        import numpy as np, torch
        def build():
            return {"fixed": {"rows": [1]}, "flat": np.zeros(100)}
        def step(flow):
            if flow.round == 1:
                flow._rows, flow._head = flow.fixed["rows"], torch.from_numpy(flow.flat[:50])
                flow._which = lambda: flow.round
            flow.flat += 1
            return flow._rows is flow.fixed["rows"], flow._head[0].item(), flow._which()
    """)
    assert linked.restarted_after_each([1, 2, 3]) == [(True, n, n) for n in (1, 2, 3)]


def test_only_what_changed_is_written_and_exported(site):
    changing = site("""
        import threading, numpy as np, torch
        from torch.utils.data import TensorDataset
        def build():
            rows = TensorDataset(torch.ones(400_000))
            store = {"lock": threading.Lock(), "set": rows, "ids": [1]}
            arrays = {"data": np.ones(500_000), "variate": np.zeros(200_000)}
            return {**arrays, "table": torch.ones(300_000), "store": store}
        def step(flow):
            flow._view = flow.data[:400_000]
            if flow.round == 2:
                flow.variate[5] = 1
                flow.table.numpy()[0] = 2
                flow.store["uses"] = 1
    """)
    untouched, changed = changing.live([1, 2]).states
    assert untouched.changed == [] and files_of(untouched.graph) == {}
    assert sorted(blob.size for blob in files_of(changed.graph).values()) == [1_200_000, 1_600_000]
    exported = changing.exported(changed)
    assert list(exported) == ["variate", "table", "store"]
    assert exported["variate"].sum() == 1 and exported["table"][:2].tolist() == [2, 1]
    assert exported["store"] == {"lock": None, "set": None, "ids": [1], "uses": 1}


def test_what_steps_let_go_of_is_freed_and_no_longer_stands_in_the_way(site):
    dropping = site("""
        import gc, os, threading, weakref, numpy as np
        def build():
            return {"raw": {"rows": np.ones(1000), "thread": threading.Thread()}}
        def step(flow):
            if flow.round == 1:
                weakref.finalize(flow.raw["rows"], os.environ.update, FREED="yes")
                flow.raw = "preprocessed"
            gc.collect()
            return flow.raw, "FREED" in os.environ
    """)
    life = dropping.live([1, 2])
    assert life.outputs[1] == ("preprocessed", True) and life.saved.unsaved == {}


def test_a_loss_that_was_kept_is_missed_only_if_it_is_used(site):
    keeping = site("""
        import torch
        build = dict
        def step(flow):
            if flow.round == 1:
                flow.losses = [torch.ones(2, requires_grad=True).sum()]
            if flow.round == 4:
                flow.losses[0].backward()
            return flow.losses[0].item()
    """)
    assert keeping.restarted_after_each([1, 2, 3]) == [2, 2, 2]
    with pytest.raises(StorageError, match="graph could not be saved"):
        keeping.restarted_after_each([1, 4])


@pytest.mark.parametrize("lost_round", [1, 3])
@pytest.mark.parametrize("mode", "wa")
def test_what_an_uncounted_round_wrote_to_a_log_is_not_there_twice(site, mode, lost_round):
    logging = site(f"""
        def build():
            return {{"log": open("scores.csv", {mode!r})}}
        def step(flow):
            flow.log.write(f"{{flow.round}} ")
    """)
    states = [None, *logging.live(range(1, lost_round + 1)).states]
    logging.live(range(lost_round, 5), states[lost_round - 1])
    assert (logging.work / "scores.csv").read_text() == "1 2 3 4 "
    assert [path.name for path in logging.work.iterdir()] == ["scores.csv"]


def test_a_callable_that_clears_its_output_folder_loses_nothing(site):
    clearing = site("""
        import os, shutil
        def build():
            shutil.rmtree("out", ignore_errors=True)
            os.mkdir("out")
            return {"log": open("out/log", "a")}
        def step(flow):
            flow.log.write(str(flow.round))
            open(f"out/model-{flow.round}", "w").close()
    """)
    clearing.restarted_after_each([1, 2, 3])
    names = sorted(path.name for path in clearing.work.rglob("*"))
    assert names == ["log", "model-1", "model-2", "model-3", "out"]
    assert (clearing.work / "out" / "log").read_text() == "123"


def test_an_unchanged_set_beside_changed_state_keeps_its_order(site):
    ordered = site("""
        def build():
            ids = set(range(0, 4000, 61))
            ids -= set(range(0, 3500, 61))
            return {"store": {"ids": ids, "uses": []}}
        def step(flow):
            flow.store["uses"].append(1)
            return list(flow.store["ids"])
    """)
    first, second = ordered.live([1, 2]).outputs
    assert first == second and ordered.restarted_after_each([1, 2]) == [first, second]


def test_logs_outside_the_working_folder_and_behind_other_objects_are_kept(site, tmp_path):
    logging = site(f"""
        import logging
        from convoyfl import rebuilt
        class Writer:
            def __init__(self):
                self.file = open("hidden.txt", "w")
                self.flush = self.file.flush
        logging.getLogger("study").addHandler(logging.FileHandler("study.log", "w"))
        def build():
            return {{"log": open({str(tmp_path / "outside")!r}, "w"), "writer": None}}
        def step(flow):
            flow.writer = flow.writer or rebuilt(Writer)
            logging.getLogger("study").error(flow.round)
            for file in flow.log, flow.writer.file:
                print(flow.round, file=file)
    """)
    logging.restarted_after_each([1, 2, 3])
    paths = tmp_path / "outside", logging.work / "hidden.txt", logging.work / "study.log"
    assert [path.read_text() for path in paths] == ["1\n2\n3\n"] * 3


@pytest.mark.parametrize("place", kept.PLACES)
def test_a_salt_moves_every_generator_and_does_so_repeatably(tmp_path, place):
    site = Site(tmp_path, "flows.kept", plan=[(name, ["data set"], place) for name in kept.RANDOM])
    calm = site.live([1, 2, 3])
    salted, again, other = (site.live([2, 3], calm.states[0], s) for s in (b"a", b"a", b"b"))
    assert salted.outputs == again.outputs
    assert site.live([3], salted.states[0]).outputs == salted.outputs[1:]
    rounds = [*calm.outputs, *salted.outputs, *other.outputs]
    draws = [draw for outputs in rounds for draw in outputs.values()]
    assert len(set(draws)) == len(draws)
