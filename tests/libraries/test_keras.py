"""A process has one Keras backend, so each backend's checks run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.libraries
@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_values_are_sent_averaged_and_restored(backend):
    checks = Path(__file__).with_name("keras_checks.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks],
        env=os.environ | {"KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
