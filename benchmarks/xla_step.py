"""What a step costs inside `lax.scan`, beside a direct call, in vecenv and in EnvPool.

python benchmarks/xla_step.py [--env CartPole-v1] [--num-envs 16]
"""

import argparse
import contextlib
import json
from functools import partial

import envpool
import jax
import numpy as np

import vecenv.envpool
from vecenv.tools.bench import machine, measure, summarise
from vecenv.tools.rounds import timed

LENGTH = 100


@contextlib.contextmanager
def stepping(library, task, num_envs, scanned):
    with contextlib.closing(library.make_gym(task, num_envs=num_envs)) as envs:
        envs.reset()
        dtype = envs.spec.action_array_spec["action"].dtype
        actions = np.zeros((LENGTH, num_envs, *envs.action_space.shape), dtype)
        if not scanned:
            yield timed(lambda: envs.step(actions[0]), 1)
            return
        handle, _, _, step = envs.xla()
        rollout = jax.jit(lambda handle, actions: jax.lax.scan(step, handle, actions))
        yield timed(lambda: jax.block_until_ready(rollout(handle, actions)), LENGTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of a round")
    args = parser.parse_args()

    jax.config.update("jax_enable_x64", True)  # So that both return the same dtypes as directly.
    lineup = {
        f"{name} {way}": partial(stepping, library, args.env, args.num_envs, way == "scan")
        for name, library in {"vecenv": vecenv.envpool, "EnvPool": envpool}.items()
        for way in ("direct", "scan")
    }
    results = summarise(measure(lineup, args.rounds, args.seconds))
    print(json.dumps(machine()))
    for name, result in results.items():
        print(f"{name:15} {1e6 / result['steps_per_second']:8,.0f} µs per step of all envs")


if __name__ == "__main__":
    main()
