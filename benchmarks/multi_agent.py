"""Env steps a second on a PettingZoo env, beside a serial loop, SuperSuit and the limit.

python benchmarks/multi_agent.py [--env mpe2.simple_spread_v4] [--num-envs 16]
"""

import argparse
import contextlib
import json
import os
from importlib import import_module

import supersuit

from vecenv.pettingzoo import AgentVectorEnv, ParallelVectorEnv
from vecenv.tools.bench import Target, line_up_agents, machine, measure, summarise
from vecenv.tools.rounds import random_actions, timed


@contextlib.contextmanager
def stepping_rows(envs, single_action_space, num_envs):
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = random_actions(single_action_space, envs.num_envs)
        yield timed(lambda: envs.step(next(actions)), num_envs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="mpe2.simple_spread_v4", help="has `parallel_env`")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="of a round")
    args = parser.parse_args()
    env_fn, size = import_module(args.env).parallel_env, args.num_envs

    def rows():
        envs = AgentVectorEnv(ParallelVectorEnv([env_fn] * size))
        return stepping_rows(envs, envs.single_action_space, size)

    def concatenated():
        one = supersuit.pettingzoo_env_to_vec_env_v1(env_fn())
        envs = supersuit.concat_vec_envs_v1(one, size, num_cpus=len(os.sched_getaffinity(0)))
        return stepping_rows(envs, envs.action_space, size)

    lineup = line_up_agents(Target(args.env, {}, env_fn), size, None, ("sync", "limit"), 0.0)
    # SuperSuit forks, so it starts before the others have processes and pipes to inherit.
    lineup = {"SuperSuit": concatenated, "vecenv rows": rows, **lineup}
    results = summarise(measure(lineup, args.rounds, args.seconds))
    print(json.dumps(machine()))
    for name, result in results.items():
        rounds, times = result["rounds"], result.get("times", {})
        ratios = ", ".join(f"{ratio:.2f} of {other}" for other, ratio in times.items())
        print(
            f"{name:12} {result['steps_per_second']:8,.0f} steps/s "
            f"({min(rounds):,.0f}-{max(rounds):,.0f})   {ratios}"
        )


if __name__ == "__main__":
    main()
