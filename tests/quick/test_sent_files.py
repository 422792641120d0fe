"""The files of `files=`: where they may land, what names them, and what a restart does to them."""

import hashlib

import msgspec
import pytest
from support import write

from convoyfl import FederatedRuntime, FlowError, limits
from convoyfl.bundle import files
from convoyfl.bundle.working_files import put_in_place
from convoyfl.envoy.source_text import as_text
from convoyfl.protocol.messages import Bundle, File, Module, encode


def bundle_with(*sent):
    return Bundle([Module("flow", "flow.py", "x = 1\n")], "flow", "Flow", files=list(sent))


def test_a_bundle_without_files_has_the_hash_of_format_1():
    stored = msgspec.to_builtins(bundle_with())
    del stored["files"], stored["generators"]
    data = encode(stored)
    assert msgspec.msgpack.decode(data, type=Bundle).source_hash == hashlib.sha256(data).hexdigest()


def test_a_files_contents_and_places_are_under_the_hash():
    sent = [File("a", [], b"1"), File("a", [], b"2"), File("b", [], b"1"), File("a", ["a"], b"1")]
    bundles = [bundle_with(), *map(bundle_with, sent)]
    assert len({each.source_hash for each in bundles}) == 5


def test_the_operator_sees_text_whole_and_other_files_by_hash():
    text = as_text(bundle_with(File("a.txt", [], b"one\ntwo"), File("b.npy", [], b"\x93")))
    assert "file a.txt" in text and "| one\n| two" in text
    assert "file b.npy" in text and hashlib.sha256(b"\x93").hexdigest() in text


@pytest.mark.parametrize(
    "path",
    ["/a", "a/../../b", "..", "", "a//b", "./a", "a\n", "a\\b", "a.pyc", ".kept-by-convoyfl/a"],
)
def test_a_path_that_leads_elsewhere_or_hides_code_does_not_decode(path):
    for file in (File(path, [], b""), File("a", [path], b"")):
        with pytest.raises(msgspec.ValidationError):
            msgspec.msgpack.decode(encode(file), type=File)


def test_a_file_next_to_the_codes_folder_is_placed_above_the_modules(tmp_path, monkeypatch):
    write(tmp_path / "conf" / "a.json", "1")
    monkeypatch.chdir(tmp_path)
    (file,) = files.read(["conf/a.json"], [tmp_path / "src"])
    assert (file.path, file.beside) == ("conf/a.json", ["../conf/a.json"])


def test_what_cannot_be_sent_is_refused_with_its_name(tmp_path, monkeypatch):
    write(tmp_path / "far.json", "1")
    home = write(tmp_path / "home" / "large.bin", "x" * 11).parent
    monkeypatch.chdir(home)
    monkeypatch.setattr(limits, "SOURCE_BYTES", 10)
    for name, cause in [("gone.json", "no file"), ("../far.json", "neither"), ("large.bin", "MiB")]:
        with pytest.raises(FlowError, match=cause) as caught:
            files.read([name], [home])
        assert name.removeprefix("../") in str(caught.value)


@pytest.mark.parametrize("given", [{"files": [3]}, {"modules": ["a/b.py"]}, {"modules": "b.py"}])
def test_a_runtime_refuses_what_is_no_path_or_module_name(given):
    with pytest.raises(TypeError, match=r"must be .* as in"):
        FederatedRuntime(**given)


def test_a_steps_change_outlasts_a_restart_and_gives_way_to_new_contents(tmp_path):
    def start(**sent):
        given = [File(name, [], data) for name, data in sent.items()]
        put_in_place(given, tmp_path / "work", tmp_path / "record")
        return {path.name: path.read_bytes() for path in (tmp_path / "work").iterdir()}

    assert start(a=b"1", b=b"1") == {"a": b"1", "b": b"1"}
    (tmp_path / "work" / "a").write_bytes(b"changed")
    assert start(a=b"1", b=b"1") == {"a": b"changed", "b": b"1"}
    assert start(a=b"2") == {"a": b"2"}
