"""The speed of batched envs, with and without a user's code.

    python -m benchmarks.batching [NAME...]

Each line is the speed of 16 envs as a multiple of another set-up's, over alternating rounds.
"""

import argparse
import contextlib
from functools import partial

import gymnasium as gym

import vecenv
from benchmarks import workloads
from vecenv.tools.bench import measure, summarise
from vecenv.tools.limit import limit
from vecenv.tools.rounds import random_actions, timed

cartpole = partial(gym.make, "CartPole-v1")


@contextlib.contextmanager
def stepping(env_fn, between=lambda envs: None, **options):
    with vecenv.AsyncVectorEnv([env_fn] * 16, **options) as envs:
        envs.reset(seed=0)
        actions = random_actions(envs.single_action_space, envs.num_envs)
        yield timed(lambda: (envs.step(next(actions)), between(envs)), envs.num_envs)


def against_stock(wrapped, stock):
    return "the same without the wrapper", partial(stepping, wrapped), partial(stepping, stock)


def against_plain(env_fn, **options):
    ours = partial(stepping, env_fn, **options)
    return "fast=False", ours, partial(ours, fast=False)


def against_limit(env_fn):
    return "the limit", partial(stepping, env_fn), partial(limit, env_fn, 16)


CASES = {
    "cheetah-bonus": against_stock(workloads.cleanrl_mujoco_with_bonus, workloads.cleanrl_mujoco),
    "breakout-bonus": against_stock(workloads.breakout_with_bonus, workloads.breakout),
    "cartpole-bonus": against_plain(lambda: workloads.Bonus(cartpole())),
    "random-gravity": against_plain(workloads.random_cartpole),
    "get-attr": against_plain(cartpole, between=lambda envs: envs.get_attr("gravity")),
    "set-attr": against_plain(cartpole, between=lambda envs: envs.set_attr("gravity", 9.0)),
    "breakout": against_limit(workloads.breakout),
    "cleanrl-breakout": against_limit(workloads.cleanrl_breakout),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}")
    for name in parser.parse_args().names or CASES:
        baseline, ours, theirs = CASES[name]
        rates = measure({"ours": ours, "theirs": theirs}, 21, 0.2)
        print(f"{name}, x {baseline}: {summarise(rates)['ours']['times']['theirs']:.2f}")


if __name__ == "__main__":
    main()
