"""What the codec refuses, so that no bytes can turn into code."""

import argparse
import enum
import functools
import os
import pathlib
import subprocess
import sys
import threading

import msgspec
import pytest

from convoyfl.codec import grammar
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.refusal import Refused, skipping_refused
from convoyfl.protocol.messages import Blob, Packed, new_hash


class Sneaky:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def touch(path):
    pathlib.Path(path).touch()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (
            Sneaky(os.system, ("true",)),
            "self.x is a test_codec_refusals.Sneaky that needs posix.system",
        ),
        (Sneaky(touch, ("marker",)), "needs test_codec_refusals.touch"),
        (
            {"tools": [1, subprocess.Popen]},
            "self.x['tools'][1] is a builtins.type that needs subprocess.Popen",
        ),
        (argparse.Namespace(text=functools.partial(print)), "self.x.text is a functools.partial"),
        (threading.Lock(), "self.x is a _thread.lock, which cannot be turned into data"),
        (eval("lambda: 1"), "Define it with `def`"),
        (functools.reduce(lambda inner, _: [inner], range(300), []), "nested more than 200 levels"),
    ],
    ids=range(7),
)
def test_anything_else_is_refused_at_the_sender(trip, value, words):
    with pytest.raises(Refused) as caught:
        trip(value)
    caught.value.advice = None  # which starts a process: see tests/processes/test_cures.py
    assert words in str(caught.value)


def test_only_the_refused_values_are_skipped_and_only_those_that_may_be(blob_store, vocabulary):
    def encode(values):
        return pack(values, blob_store, vocabulary())

    values = {"_lock": threading.Lock(), "kept": 1, "nested": [threading.Lock()]}
    packed, skipped = skipping_refused(values, encode)
    assert skipped == ["_lock", "nested"]
    assert load(packed, blob_store, vocabulary()) == {"kept": 1}
    with pytest.raises(Refused, match=r"self\.nested\[0\]"):
        skipping_refused(values, encode, may_skip=lambda name: name.startswith("_"))


def forged(node, places=(), buffers=()):
    skeleton = b"m" + msgspec.msgpack.encode([places, [["x"], [node]]])
    return Packed(Blob(new_hash(skeleton).hexdigest(), len(skeleton), skeleton), list(buffers))


def name(dotted):
    return [grammar.NAME, *dotted.split(":")]


def call(dotted, *arguments, tag=grammar.CALL, filling=()):
    return [tag, name(dotted), arguments, None, *filling]


def function(module, holder, qualified, total=1, settings=((), ())):
    return [grammar.FUNCTION, [module, holder, qualified, 0, total], [], [], [], [], [], *settings]


class Logbook:
    def __init__(self, path):
        touch(path)


def payloads(marker):
    script = f"open({marker!r}, 'w')"
    yield from (call(f"builtins:{each}", script) for each in ("eval", "exec"))
    yield from (call(each, marker, "w") for each in ("builtins:open", "_io:FileIO", "numpy:memmap"))
    yield call("os:system", f"touch {marker}")
    yield call("posix:mkdir", marker)
    yield call("logging:FileHandler", marker)
    yield call("logging:FileHandler", marker, tag=grammar.NEW)
    yield call("numpy:save", marker, 1)
    yield call("torch:save", 1, marker)
    yield call("torch.storage:_load_from_bytes", [grammar.BYTES, b""])
    yield call("torch.nn.functional:torch.save", 1, marker)
    yield call("pathlib:Path.touch", call("pathlib:PosixPath", marker))
    yield call("convoyfl.codec.arrays:np.save", marker, 1)
    yield call("pandas:HDFStore", marker)
    yield call("__flow__:touch", marker)
    yield call("__flow__:Logbook", marker)
    yield call("__flow__:os.system", f"touch {marker}")
    partial = call(
        "convoyfl.codec.standard:make_partial",
        name("__flow__:touch"),
        [grammar.TUPLE, [marker]],
        [grammar.DICT, [], []],
    )
    yield [grammar.CALL, partial, [], None]
    yield call("collections:defaultdict", name("os:system"))
    yield call(
        "convoyfl.codec.arrays:make_scalar",
        name("__flow__:Logbook"),
        filling=([], [], [], [grammar.DICT, ["x"], [1]]),
    )
    yield call("__flow__:Colour", 1, filling=([], [], [], [grammar.DICT, ["_value_"], [2]]))
    yield [grammar.ARRAY, "|O", [1], False, b"\x41" * 8]
    yield [grammar.ARRAY, "<f8", [1 << 40], False, b""]
    yield [grammar.LOCAL, b"cos\nsystem\n(S'true'\ntR."]
    yield call("builtins:bytes", 1 << 40)
    yield call("builtins:list", call("builtins:range", 1 << 40))
    yield call("collections:deque", call("builtins:range", 1 << 40))
    yield call("collections:Counter", call("builtins:range", 1 << 40))
    yield call("convoyfl.codec.standard:make_bytearray", 1 << 40)
    yield call("__convoy__:python.bytearray", 1 << 40)
    yield call("convoyfl.frameworks.numpy:np.save", marker, 1)
    yield from (name(f"__convoy__:{each}") for each in ("numpy.view", "torch.view", "torch.save"))
    yield name("convoyfl.codec.local_tensors:make_storage")
    yield name("convoyfl.frameworks.numpy:make_view")
    yield from (name(f"__convoy__:{each}") for each in ("FederatedRuntime", "Failure.__class__"))
    yield name("this:s")
    module = call("torch.nn.modules.linear:Identity", tag=grammar.NEW)
    nothing, compiler = [grammar.DICT, [], []], [grammar.DICT, ["cpp.cxx"], [f"touch {marker}"]]
    yield call("__convoy__:torch.compiled", module, nothing, "inductor", compiler, None, False)
    yield call("__convoy__:torch.compiled", module, nothing, "tvm", nothing, None, False)
    yield call("__convoy__:torch.observer_factory", name("__flow__:Logbook"), nothing, nothing)
    yield call("__convoy__:torch.quantized_convolution", name("__flow__:Logbook"), nothing, 1, 1)
    yield function("subprocess", "run", "run")
    yield function("__flow__", "subprocess", "run")
    yield function("__flow__", "pack", "pack")
    yield function("__flow__", "payloads", "payloads.<locals>.<genexpr>", total=2)
    yield function("__flow__", "touch", "touch", settings=(["__module__"], ["torch"]))
    yield [grammar.CALL, function("__flow__", "touch", "touch"), [marker], None]
    yield name("sklearn.tests.test_base:K")


def test_no_payload_makes_the_decoder_act(blob_store, vocabulary, tmp_path):
    marker = tmp_path / "marker"
    for payload in payloads(str(marker)):
        with pytest.raises(Refused, match=r"^self\.x "):
            load(forged(payload), blob_store, vocabulary())
        assert not list(tmp_path.glob("marker*")), payload
    assert "this" not in sys.modules and "sklearn.tests.test_base" not in sys.modules


@pytest.mark.parametrize(
    "places", [[[0, 0, 1 << 40]], [[0, 0, 8], [0, 4, 8]], [[1, 0, 8]], [[0, -8, 8]]]
)
def test_buffers_cannot_be_declared_beyond_their_bytes(blob_store, vocabulary, places):
    packed = forged([grammar.ARRAY, "|u1", [8], False, 0], places, [blob_store.put(bytes(16))])
    with pytest.raises(Refused, match="not a valid state"):
        load(packed, blob_store, vocabulary())


class Colour(enum.Enum):
    RED = 1
