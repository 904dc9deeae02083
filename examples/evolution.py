"""Evolution strategies on `envs.map`: each worker plays whole episodes, one after another.

python examples/evolution.py
python examples/evolution.py --env Swimmer-v5 --generations 30 --pairs 8
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np

import vecenv


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--env", default="CartPole-v1", help="a Gymnasium id with vector observations")
    option("--num-envs", type=int, default=8, help="the most episodes played at once")
    option("--seed", type=int, default=0, help="for the episodes and the noise")
    option("--generations", type=int, default=20, help="updates of the weights")
    option("--pairs", type=int, default=16, help="directions tried both ways in each generation")
    option("--noise", type=float, default=0.2, help="how far a candidate lies from the weights")
    option("--learning-rate", type=float, default=0.2, help="how far an update moves the weights")
    args = parser.parse_args(argv)
    if min(args.num_envs, args.generations, args.pairs) < 1:
        parser.error("--num-envs, --generations and --pairs must be at least 1")
    return args


def play(env, candidate):
    """Runs in a worker. Returns what a linear policy earns in one episode."""
    weights, seed = candidate
    space = env.action_space
    discrete = isinstance(space, gym.spaces.Discrete)
    observation, _ = env.reset(seed=seed)  # So the result is the same in whichever worker.
    total, ended = 0.0, False
    while not ended:
        out = observation @ weights
        action = out.argmax() if discrete else out.clip(space.low, space.high)
        observation, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
    return total


def train(envs, args):
    """Returns the weights, and the mean return of each generation's candidates."""
    rng = np.random.default_rng(args.seed)
    spaces = envs.single_observation_space, envs.single_action_space
    weights, means = np.zeros([gym.spaces.flatdim(space) for space in spaces]), []
    for generation in range(1, args.generations + 1):
        directions = rng.standard_normal((args.pairs, *weights.shape))
        seeds = rng.integers(2**31, size=args.pairs).tolist()
        # Both of a pair start from the same state, so only their weights set them apart.
        candidates = [
            (weights + sign * args.noise * direction, seed)
            for direction, seed in zip(directions, seeds, strict=True)
            for sign in (1, -1)
        ]
        returns = np.reshape(envs.map(play, candidates), (args.pairs, 2))
        gains = (returns[:, 0] - returns[:, 1]) / (returns.std() + 1e-8)
        weights += args.learning_rate * np.tensordot(gains, directions, 1) / args.pairs
        means.append(returns.mean())
        print(f"{args.env}, generation {generation}: return {means[-1]:.1f}")
    return weights, means


def main(argv=None):
    args = parse_arguments(argv)
    with vecenv.AsyncVectorEnv([partial(gym.make, args.env)] * args.num_envs) as envs:
        return train(envs, args)


if __name__ == "__main__":
    main()
