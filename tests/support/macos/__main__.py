"""Runs a command under the emulation: `python -m tests.support.macos pytest tests/test_pool.py`."""

import os
import subprocess
import sys
import tempfile

from tests.support.macos import environment

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **environment(folder)}))
