import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_the_xla_cases():
    """In a process of their own: once JAX has started its threads, a fork is unsafe."""
    cases = Path(__file__).with_name("xla_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
