"""The time to start 8 CartPoles, beside another checkout's: `python -m benchmarks.startup OTHER`.

Each start is in a new process, from the constructor's call to the end of the first reset. CPU time
is that of the caller and all its children.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PREAMBLES = {
    "a bare script": "",
    "with torch and a 1 GB global": "import numpy, torch\nBUFFER = numpy.ones(125_000_000)",
}
SCRIPT = """
import time, gymnasium as gym, psutil, vecenv

def cpu():
    children = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    return time.process_time() + sum(times.user + times.system for times in children)

began, used = time.perf_counter(), cpu()
with vecenv.AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 8) as envs:
    envs.reset(seed=0)
    print(time.perf_counter() - began, cpu() - used)
"""


def start(script: Path, checkout: Path) -> list[float]:
    variables = {**os.environ, "PYTHONPATH": str(checkout)}
    variables["PYTHONPYCACHEPREFIX"] = str(script.parent / "bytecode")
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    output = subprocess.check_output([sys.executable, script], env=variables, cwd=script.parent)
    return [float(seconds) for seconds in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder of the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    checkouts = (Path(__file__).parents[1].resolve(), args.other.resolve())
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        for name, preamble in PREAMBLES.items():
            script.write_text(preamble + SCRIPT)
            # The first round is dropped: it compiles the bytecode.
            rounds = [[start(script, c) for c in checkouts] for _ in range(args.rounds + 1)][1:]
            for column, clock in enumerate(("wall", "CPU")):
                ours, theirs = (statistics.median(r[k][column] for r in rounds) for k in (0, 1))
                print(f"{name}, {clock}: {ours:.3f} s against {theirs:.3f} s, {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
