"""Linux, made to look like macOS to vecenv: no Linux-only call or file, and waits that poll."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def environment(folder):
    """The variables that turn the emulation on. `folder` gets a library, which they name."""
    library = str(Path(folder).absolute() / "polling.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "polling.c"], check=True)
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    return {"LD_PRELOAD": library, "PYTHONPATH": path}
