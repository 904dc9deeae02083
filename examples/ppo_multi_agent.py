"""One policy for all three agents of simple_spread, trained by the PPO of ppo.py as it stands.

pip install mpe2
python examples/ppo_multi_agent.py

It takes ppo.py's options, but for --env, --normalize and --checkpoint. Each agent counts as an env,
so a step is one of an agent, and so is a return.
"""

import math
import os
import sys

import ppo
from mpe2 import simple_spread_v4

import vecenv
from vecenv.pettingzoo import AgentVectorEnv, ParallelVectorEnv

AGENTS = 3
DEFAULTS = (
    "--env simple_spread --num-envs 48 --steps 300000 --rollout 50 --epochs 4 --minibatch 512 "
    "--gamma 0.9 --lam 0.8 --curve curve-multi-agent.png"
)


def make_envs(num_envs):
    """One worker's games, as a vector env with a row for each agent."""
    env_fns = [simple_spread_v4.parallel_env] * (num_envs // AGENTS)
    return AgentVectorEnv(ParallelVectorEnv(env_fns, autoreset_mode="SameStep", num_workers=0))


def main(argv=None):
    args = ppo.parse_arguments(DEFAULTS.split() + (sys.argv[1:] if argv is None else argv))
    if args.env != "simple_spread" or args.normalize or args.checkpoint:
        sys.exit("This example takes no --env, --normalize or --checkpoint.")
    if args.num_envs % AGENTS:
        sys.exit(f"--num-envs counts agents, so it must be a multiple of {AGENTS}.")
    with vecenv.Collector(
        make_envs,
        ppo.act,
        args.rollout,
        seed=args.seed,
        lag=args.lag,
        num_envs=args.num_envs,
        num_workers=math.gcd(args.num_envs // AGENTS, os.cpu_count()),  # Each gets whole games.
    ) as collector:
        episodes = ppo.train(collector, args)
    ppo.save_curve(episodes, "Shared-policy PPO on simple_spread", args.curve)
    print(f"simple_spread: {ppo.report(episodes)}. The curve is in {args.curve}.")
    return episodes


if __name__ == "__main__":
    main()
