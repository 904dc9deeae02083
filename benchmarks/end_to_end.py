"""Wall time of the PPO examples in a step loop, on vecenv and on Gymnasium's Sync and Async.

python -m benchmarks.end_to_end {cartpole,halfcheetah,atari} [--steps N] [--rounds 3]

A round builds the envs, trains from the same seed, and closes them. All of that is timed.
"""

import argparse
import contextlib
import io
import json
import runpy
import statistics
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

import gymnasium as gym

import vecenv
from benchmarks.step_loop import StepLoop
from vecenv.envs import AtariEnv
from vecenv.tools.bench import machine, measure, summarise

EXAMPLES = Path(__file__).parent.parent / "examples"
TASKS = {
    "cartpole": ("ppo.py", "--env CartPole-v1 --num-envs 8", 100_000),
    "halfcheetah": (
        "ppo.py",
        "--env HalfCheetah-v5 --num-envs 16 --normalize --rollout 128 --learning-rate 6e-4",
        100_000,
    ),
    "atari": ("ppo_pixels.py", "--game breakout --num-envs 8", 20_000),
}
CLASSES = {
    "vecenv": vecenv.AsyncVectorEnv,
    "Gymnasium Sync": gym.vector.SyncVectorEnv,
    "Gymnasium Async": gym.vector.AsyncVectorEnv,
}


def build_envs(cls, task, example, args):
    if task == "atari":
        return cls([partial(AtariEnv, args.game)] * args.num_envs)
    env_fns = [partial(example["make_env"], args)] * args.num_envs
    return StepLoop(cls, env_fns, example["act"], args.rollout, args.seed)


@contextlib.contextmanager
def training(name, train, build, args, log):
    """Its round ignores the time it is given: the work is fixed. The first is a short warm-up."""
    rollout = args.num_envs * args.rollout
    lengths = iter([rollout])

    def run(_seconds):
        steps = next(lengths, args.steps // rollout * rollout)
        start = perf_counter()
        with contextlib.closing(build()) as envs, contextlib.redirect_stdout(io.StringIO()):
            built = perf_counter()
            episodes = train(envs, argparse.Namespace(**{**vars(args), "steps": steps}))
        end = perf_counter()
        log.append({"build": built - start, "all": end - start, "episodes": episodes})
        print(f"{name}: {steps:,} steps in {end - start:.2f} s", file=sys.stderr, flush=True)
        return steps / (end - start)

    yield run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int, help="in a run")
    parser.add_argument("--num-envs", type=int, help="in place of the task's own number")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-async", action="store_true", help="leave Gymnasium's Async out")
    options = parser.parse_args()

    script, line, steps = TASKS[options.task]
    line += f" --steps {options.steps or steps}"
    line += f" --num-envs {options.num_envs}" if options.num_envs else ""
    example = runpy.run_path(str(EXAMPLES / script))
    args = example["parse_arguments"](line.split())
    builds = {
        name: partial(build_envs, cls, options.task, example, args) for name, cls in CLASSES.items()
    }
    if options.no_async:
        del builds["Gymnasium Async"]
    logs = {name: [] for name in builds}
    lineup = {
        name: partial(training, name, example["train"], build, args, logs[name])
        for name, build in builds.items()
    }
    results = summarise(measure(lineup, options.rounds, 1.0))

    print(json.dumps(machine()), f"{script} {line}", sep="\n")
    for name, result in results.items():
        runs = logs[name][1:]
        seconds = [run["all"] for run in runs]
        same = all(run["episodes"] == logs["vecenv"][-1]["episodes"] for run in runs)
        print(
            f"{name:16} {statistics.median(seconds):6.2f} s ({min(seconds):.2f}-{max(seconds):.2f})"
            f"   building: {statistics.median(run['build'] for run in runs):.2f} s"
            f"   vecenv's time / this: {result['times'].get('vecenv', 1):.2f}"
            f"   same episodes: {same}"
        )


if __name__ == "__main__":
    main()
