"""One policy for all three agents of simple_spread, trained by the PPO of ppo.py as it stands.

pip install mpe2
python examples/ppo_multi_agent.py

It takes ppo.py's options, but for --env. A step is one of an agent, and so is a return.
"""

import sys

import ppo
from mpe2 import simple_spread_v4

from vecenv.pettingzoo import AgentVectorEnv, ParallelVectorEnv

DEFAULTS = (
    "--env simple_spread --num-envs 16 --steps 300000 --rollout 52 --epochs 4 --minibatch 512 "
    "--gamma 0.9 --lam 0.8 --normalize --curve curve-multi-agent.png"
)


def main(argv=None):
    args = ppo.parse_arguments(DEFAULTS.split() + (sys.argv[1:] if argv is None else argv))
    if args.env != "simple_spread":
        sys.exit("This example has one env, and takes no --env.")
    with AgentVectorEnv(ParallelVectorEnv([simple_spread_v4.parallel_env] * args.num_envs)) as envs:
        episodes = ppo.train(envs, args)
    ppo.save_curve(episodes, "Shared-policy PPO on simple_spread", args.curve)
    print(f"simple_spread: {ppo.report(episodes)}. The curve is in {args.curve}.")
    return episodes


if __name__ == "__main__":
    main()
