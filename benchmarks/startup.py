"""Time and memory until the first step of 8 envs that use torch: `python -m benchmarks.startup`.

Each start is in a new process that has imported torch, and has a worker for each env. Time runs
from the constructor's call. Memory is the PSS of the caller and all its descendants.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

GYMNASIUM = "from gymnasium.vector import AsyncVectorEnv as Envs"
SB3 = "from stable_baselines3.common.env_util import make_vec_env"
MAKE_VEC_ENV = "make_vec_env(make, 8, vec_env_cls=SubprocVecEnv, vec_env_kwargs={})"
SIDES = {
    "Gymnasium": (GYMNASIUM, "Envs([make] * 8)"),
    "vecenv": ("from vecenv import AsyncVectorEnv as Envs", "Envs([make] * 8, num_workers=8)"),
    "SB3, forked": (
        f"{SB3}\nfrom stable_baselines3.common.vec_env import SubprocVecEnv",
        MAKE_VEC_ENV.format({"start_method": "fork"}),
    ),
    "vecenv.sb3": (
        f"{SB3}\nfrom vecenv.sb3 import SubprocVecEnv",
        MAKE_VEC_ENV.format({"num_workers": 8}),
    ),
}
SCRIPT = """
import time, gymnasium as gym, numpy as np, psutil, torch
{}

def make():
    squash = lambda obs: torch.tanh(torch.from_numpy(obs)).numpy()
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), squash, None)

began = time.perf_counter()
envs = {}
envs.reset()
envs.step(np.zeros(8, int))
seconds = time.perf_counter() - began
job = [psutil.Process(), *psutil.Process().children(recursive=True)]
print(seconds, sum(process.memory_full_info().pss for process in job) / 1e6)
envs.close()
"""


def start(script: Path, side: str) -> list[float]:
    script.write_text(SCRIPT.format(*SIDES[side]))
    return [*map(float, subprocess.check_output([sys.executable, script]).split())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        results = [{side: start(script, side) for side in SIDES} for _ in range(rounds)]
    for side in SIDES:
        seconds, megabytes = (statistics.median(r[side][k] for r in results) for k in (0, 1))
        print(f"{side:12} {seconds:.2f} s  {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
