"""vecenv.ray on simulated nodes, beside the local classes on the same cores.

python -m benchmarks.ray_pool [--env Humanoid-v5] [--num-envs 64] [--batch-size 32]
python -m benchmarks.ray_pool --env blank:84x84x4 --sync    # only the cost of a step's messages
"""

import argparse
import json
import math
from functools import partial

import gymnasium as gym
import numpy as np

import vecenv
from tests.ray.simulated import loopback_settings, simulated_cluster
from vecenv.system.cpus import read_topology
from vecenv.tools.bench import machine, measure, summarise
from vecenv.tools.rounds import pooling, stepping


class Blank(gym.Env):
    """Does no work, and returns an observation of so many bytes."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.observation = np.ones(shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


def factory(name):
    if name.startswith("blank:"):
        return partial(Blank, tuple(map(int, name.removeprefix("blank:").split("x"))))
    return partial(gym.make, name)


def compare(name, args, cpus):
    from vecenv import ray as on_ray

    env_fns, size = [factory(name)] * args.num_envs, args.num_envs if args.sync else args.batch_size

    def start(module, **options):
        if args.sync:
            return stepping(module.AsyncVectorEnv(env_fns, **options))
        return pooling(module.Pool(env_fns, size, **options), size, seed=0)

    lineup = {
        "local": partial(start, vecenv, num_workers=cpus * args.nodes),
        "ray": partial(start, on_ray, num_nodes=args.nodes, cpus_per_node=cpus),
    }
    results = summarise(measure(lineup, args.rounds, args.seconds))
    print(f"{name} x{args.num_envs}, batches of {size}, {args.nodes} node(s) of {cpus} CPU(s)")
    for contender, result in results.items():
        rate, rounds = result["steps_per_second"], result["rounds"]
        print(
            f"  {contender:6}{rate:10,.0f} steps/s ({min(rounds):,.0f}-{max(rounds):,.0f})"
            f"{1000 * size / rate:8.2f} ms a batch"
        )
    print(f"  ray / local: {results['ray']['times']['local']:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", nargs="+", default=["Ant-v5", "Humanoid-v5"])
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--sync", action="store_true", help="AsyncVectorEnv in place of Pool")
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="of a round")
    args = parser.parse_args()
    if not args.sync and args.num_envs % args.batch_size:
        parser.error("--batch-size must divide --num-envs, so that rounds can drain.")

    cpus = math.ceil(read_topology().usable_cores / args.nodes)
    print(json.dumps(machine()))
    with loopback_settings(), simulated_cluster(*[cpus] * args.nodes):
        for name in args.env:
            compare(name, args, cpus)


if __name__ == "__main__":
    main()
