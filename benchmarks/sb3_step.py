"""Steps a second of vecenv's SubprocVecEnv, beside SB3's own classes.

python benchmarks/sb3_step.py [--env HalfCheetah-v5] [--num-envs 16] [--monitor | --atari]
"""

import argparse
import contextlib
import json
from functools import partial

import gymnasium as gym

from vecenv.tools.bench import machine, measure, summarise
from vecenv.tools.rounds import random_actions, timed


@contextlib.contextmanager
def stepping(build):
    with contextlib.closing(build()) as envs:
        envs.seed(0)
        envs.reset()
        actions = random_actions(envs.action_space, envs.num_envs)
        yield timed(lambda: envs.step(next(actions)), envs.num_envs)


def main():
    # Imported here, because each of SB3's workers runs the top of this file again.
    from stable_baselines3.common import env_util, vec_env

    import vecenv.sb3

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="of a round")
    parser.add_argument("--monitor", action="store_true", help="build with make_vec_env")
    parser.add_argument("--atari", action="store_true", help="build with make_atari_env")
    parser.add_argument("--start-method", help="for SB3's class; it is not timed")
    args = parser.parse_args()

    def build(cls, **keywords):
        if args.monitor or args.atari:
            make = env_util.make_atari_env if args.atari else env_util.make_vec_env
            return make(args.env, args.num_envs, vec_env_cls=cls, vec_env_kwargs=keywords)
        return cls([partial(gym.make, args.env)] * args.num_envs, **keywords)

    builders = {
        "vecenv": partial(build, vecenv.sb3.SubprocVecEnv),
        "SB3 SubprocVecEnv": partial(build, vec_env.SubprocVecEnv, start_method=args.start_method),
        "SB3 DummyVecEnv": partial(build, vec_env.DummyVecEnv),
    }
    lineup = {name: partial(stepping, builder) for name, builder in builders.items()}
    results = summarise(measure(lineup, args.rounds, args.seconds))
    print(json.dumps(machine()))
    for name, result in results.items():
        rounds, ratio = result["rounds"], results["vecenv"]["times"].get(name, 1)
        print(
            f"{name:18} {result['steps_per_second']:8,.0f} steps/s "
            f"({min(rounds):,.0f}-{max(rounds):,.0f})   vecenv / this: {ratio:.2f}"
        )


if __name__ == "__main__":
    main()
