"""How packages are named on a user's machine, and compared at a node."""

import sys
from importlib import metadata

import pytest
from support.wheels import install

from convoyfl.bundle.requirements import named_by, pip_arguments
from convoyfl.node.supervisor.versions import difference
from convoyfl.protocol.messages import Bundle


def compared(folder, requirement):
    return difference(Bundle([], "flow", "Flow", needs={"rare": requirement}), "a", [str(folder)])


@pytest.mark.parametrize(("here", "is_told"), [("1.9", False), ("1.9+cpu", False), ("1.9.1", True)])
def test_only_another_public_version_is_a_difference(tmp_path, here, is_told):
    assert bool(compared(install(tmp_path, here), "Rare.Package==1.9")) == is_told


def test_a_package_is_compared_though_another_distribution_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(install(tmp_path, "1.5", name="rare-headless"))])
    assert "1.5 (the flow was sent with 1.9)" in compared(tmp_path, "rare-package==1.9")


def test_nothing_is_searched_for_a_package_whose_version_the_user_did_not_send(monkeypatch):
    monkeypatch.delattr(metadata, "distributions")
    assert compared("nowhere", "") == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file_is_read_as_windows_writes_it(tmp_path, encoding):
    (tmp_path / "all.txt").write_bytes("a==1\r\n# größe\r\nb\r\n".encode(encoding))
    assert list(named_by(["-r", "all.txt"], tmp_path)) == ["a==1", "b"]


def test_a_path_on_windows_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert pip_arguments(r'%pip install -r ..\all.txt "a >= 1"') == ["-r", r"..\all.txt", "a >= 1"]
