"""Where a synchronous step's time goes: `python -m benchmarks.step_profile ENV [--batched]`."""

import argparse
from time import perf_counter_ns

import numpy as np

import vecenv
from vecenv.cli.arguments import add_target, find_target
from vecenv.shm.channel import BUSY_NS
from vecenv.tools.rounds import random_actions


def profile(envs, seconds):
    """Nanoseconds of each step: the mean worker's, the slowest's beyond that, and the rest."""
    envs.reset(seed=0)
    actions = random_actions(envs.single_action_space, envs.num_envs)
    links = envs._engine._backend._backend._links
    end = perf_counter_ns() + seconds * 1e9
    while perf_counter_ns() < end:
        before = [link.words[BUSY_NS] for link in links]
        start = perf_counter_ns()
        envs.step(next(actions))
        taken = perf_counter_ns() - start
        busy = [link.words[BUSY_NS] - earlier for link, earlier in zip(links, before, strict=True)]
        mean = sum(busy) / len(busy)
        yield mean, max(busy) - mean, taken - max(busy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_target(parser, default="HalfCheetah-v5")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--batched", action="store_true", help="build the envs with make_vec")
    args = parser.parse_args()
    target = find_target(args)
    with (
        vecenv.make_vec(target.name, args.num_envs, "async", **target.keywords)
        if args.batched
        else vecenv.AsyncVectorEnv([target.env_fn] * args.num_envs)
    ) as envs:
        parts = np.mean(list(profile(envs, 8))[5:], axis=0)
    print(f"{parts.sum() / 1000:,.0f} us a step")
    for name, part in zip(("workers", "waiting for the slower", "parent"), parts, strict=True):
        print(f"  {name:24}{part / parts.sum():4.0%}")


if __name__ == "__main__":
    main()
