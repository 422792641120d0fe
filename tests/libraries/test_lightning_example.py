"""The Lightning example learns, in a simulation and in a federation."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "lightning_model.py"


@pytest.mark.parametrize("options", [["--local"], []], ids=["local", "federation"])
def test_the_example_learns(options, tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLE, *options], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"round \d: ([\d.]+)", done.stdout + done.stderr))
    assert first < 0.3 and last > 0.8
