import subprocess
import sys
import warnings

import pytest

from vecenv.monitor import stalls


@pytest.fixture
def caught():
    """The stall warnings so far, as `warnings.WarningMessage`s. Other warnings stay errors."""
    with warnings.catch_warnings(record=True) as records:
        warnings.filterwarnings("always", category=stalls.StallWarning)
        yield records


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "PATIENCE_SECONDS", 1.0)


@pytest.fixture
def start():
    """Runs Python code in a process that ends with the test."""
    processes = []

    def start(code, *arguments, **keywords):
        processes.append(subprocess.Popen([sys.executable, "-c", code, *arguments], **keywords))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
