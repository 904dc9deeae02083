"""Recordings that a release made still replay. `record.py` made them."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("recordings")
ERRORS = {
    "make_vec_with_wrappers": "TypeError: '>=' not supported",
    "batched_mujoco": "ValueError: Action dimension mismatch",
    "set_attr": "TypeError: can't multiply sequence",
    "changed_module": "ValueError: could not convert string to float",
    "sb3": "TypeError: can't multiply sequence",
    "envpool_classic": "AssertionError: np.int64(99)",
    "envpool_atari": "ValueError: pong takes an integer action from 0 to 5",
}


@pytest.mark.parametrize(
    ("version", "name"), sorted((path.parent.name, path.stem) for path in FOLDER.glob("*/*"))
)
def test_a_recording_fails_again_at_its_last_step(version, name):
    path = FOLDER / version / f"{name}.vecenv"
    done = subprocess.run(
        [sys.executable, "-m", "vecenv", "replay", path], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert ERRORS[name] in done.stdout.splitlines()[0]  # As it was recorded,
    assert ERRORS[name] in done.stderr  # and as it happened again.
    assert "Going on after" not in done.stdout  # Each call worked.
    assert done.stdout.endswith("env 0 raised in step 4.\n")
