"""A node installs what a flow needs, however its own Python was set up."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import ROOT
from support.wheels import build_wheel, install

OUR_PACKAGES = Path(sysconfig.get_path("purelib"))
NEWEST = ROOT / ".python-newest"
NODE = """
import asyncio, json, pathlib, sys
from convoyfl.node.supervisor.environment import prepare
from convoyfl.protocol.messages import Bundle
exec(sys.argv[2])
builds = []
bundle = Bundle([], "flow", "Flow", needs={"rare": "rare-package==1.0"}, requirements=sys.argv[3:])
found = asyncio.run(prepare(bundle, "a", True, pathlib.Path(sys.argv[1]), lambda: builds.append(1)))
print(json.dumps(vars(found) | {"has_built": bool(builds)}))
"""


@pytest.fixture
def env(tmp_path):
    """With it, pip sees one local folder of wheels and nothing else."""
    build_wheel(tmp_path / "wheels", "1.0")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("PIP", "PYTH"))}
    return kept | {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path / "wheels"),
    }


@pytest.fixture
def prepare(tmp_path, env):
    """Has a node on that Python prepare a flow that imports `rare`."""

    def run(python, *requirements, first=""):
        line = [python, "-c", NODE, tmp_path / "environments", first, *requirements]
        return json.loads(subprocess.check_output(line, env=env))

    return run


def worker_finds(found, env):
    """The version of `rare` in a process that can also be a worker."""
    assert not found["problem"]
    line = [found["python"], "-P", "-c", "import convoyfl.worker.main, rare; print(rare.VERSION)"]
    return subprocess.check_output(line, env=env, text=True).strip()


def link_our_packages(folder, but=()):
    folder.mkdir(parents=True, exist_ok=True)
    for path in OUR_PACKAGES.iterdir():
        if not path.name.startswith(but):
            (folder / path.name).symlink_to(path)


def new_venv(home, but=()):
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    link_our_packages(packages, but)
    return home / "bin/python"


def test_where_convoyfl_lies_in_the_user_site(prepare, env, tmp_path):
    base = tmp_path / "Zoë's home"
    link_our_packages(Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(base)})))
    env |= {"PYTHONUSERBASE": str(base), "PIP_USER": "1"}
    assert worker_finds(prepare(sys._base_executable), env) == "1.0"


def test_in_a_virtual_environment_without_pip(prepare, env, tmp_path):
    python = new_venv(tmp_path / "venv", but=("pip",))
    found = prepare(python, first="sys.modules['ensurepip'] = None")
    assert "neither pip nor ensurepip. Its operator can add pip" in found["problem"]
    assert worker_finds(prepare(python), env) == "1.0"
    assert subprocess.run([python, "-c", "import pip"], capture_output=True).returncode == 1


def test_from_where_the_nodes_own_environment_tells_pip_to_look(prepare, env, tmp_path):
    python = new_venv(tmp_path / "venv")
    links = env.pop("PIP_FIND_LINKS")
    del env["PIP_CONFIG_FILE"]  # set to nothing, it would hide every file of settings
    (tmp_path / "venv/pip.conf").write_text(f"[install]\nfind-links = {links}\n")
    assert worker_finds(prepare(python), env) == "1.0"


def test_after_the_node_has_moved_to_another_environment(prepare, env, tmp_path):
    old = new_venv(tmp_path / "old")
    assert prepare(old)["has_built"] and not prepare(old)["has_built"]
    (tmp_path / "old").rename(tmp_path / "gone")
    assert worker_finds(prepare(sys.executable), env) == "1.0"


def test_after_the_interpreter_that_it_was_built_on_has_gone(prepare, env, tmp_path):
    link = Path(prepare(sys.executable)["python"])
    link.unlink()
    link.symlink_to(tmp_path / "python3.10")
    assert worker_finds(prepare(sys.executable), env) == "1.0"


def test_after_an_upgrade_to_the_newest_python(prepare, env):
    if not (NEWEST / "installed").exists():
        pytest.skip("needs the Python that `make newest-python` installs with micromamba")
    prepare(sys.executable)
    found = prepare(NEWEST / "bin/python")
    assert worker_finds(found, env) == "1.0"
    assert Path(found["python"]).resolve() == (NEWEST / "bin/python").resolve()


def test_versions_are_compared_with_those_that_the_worker_gets(prepare, env, tmp_path):
    python = new_venv(tmp_path / "venv")
    install(next(tmp_path.glob("venv/lib/*/site-packages")), "0.9")
    assert "rare-package 0.9 (the flow was sent with 1.0)" in prepare(python)["difference"]
    found = prepare(python, "rare-package>=1")
    assert worker_finds(found, env) == "1.0" and not found["difference"]


def test_what_pip_said_stays_at_the_node(prepare, tmp_path):
    found = prepare(sys.executable, "rare-package==7")
    assert found["problem"].endswith("Its operator can read why in environments/pip.log.")
    assert "rare-package==7" in (tmp_path / "environments/pip.log").read_text()
    assert not any(path.is_dir() for path in (tmp_path / "environments").iterdir())
