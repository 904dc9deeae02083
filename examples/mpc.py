"""Model-predictive control with no learning: try plans in copies of the env, and follow the best.

python examples/mpc.py
"""

import argparse

import numpy as np

import vecenv


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--env", default="HalfCheetah-v5", help="a Gymnasium id with continuous actions")
    option("--plans", type=int, default=64, help="plans tried for each action, one in each env")
    option("--horizon", type=int, default=12, help="steps in a plan")
    option("--steps", type=int, default=200, help="the most steps to play")
    option("--seed", type=int, default=0, help="for the env and the plans")
    args = parser.parse_args(argv)
    if min(args.plans, args.horizon, args.steps) < 1:
        parser.error("--plans, --horizon and --steps must be at least 1")
    return args


def best_plan(planners, state, guess, rng):
    """Of the guess and of plans near it, each an array of one action for each step."""
    space = planners.single_action_space
    noise = rng.normal(0, (space.high - space.low) / 4, (planners.num_envs, *guess.shape))
    noise[0] = 0
    plans = np.clip(guess + noise, space.low, space.high).astype(space.dtype)

    planners.set_state(state)
    returns, running = np.zeros(planners.num_envs), np.ones(planners.num_envs, bool)
    for actions in plans.swapaxes(0, 1):
        _, rewards, terminated, truncated, _ = planners.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
    return plans[returns.argmax()]


def play(env, policy, args):
    env.reset(seed=args.seed)
    total = 0.0
    for _ in range(args.steps):
        _, (reward,), (terminated,), (truncated,), _ = env.step([policy()])
        total += reward
        if terminated or truncated:
            break
    return total


def main(argv=None):
    args = parse_arguments(argv)
    rng = np.random.default_rng(args.seed)
    with (
        vecenv.make_vec(args.env, 1, num_workers=0) as env,
        vecenv.make_vec(args.env, args.plans) as planners,
    ):
        space = env.single_action_space
        plan = np.zeros((args.horizon, *space.shape))

        def planned_action():
            nonlocal plan
            plan = best_plan(planners, env.get_state(0), np.roll(plan, -1, axis=0), rng)
            return plan[0]

        space.seed(args.seed)
        planned, random = play(env, planned_action, args), play(env, space.sample, args)
    print(f"{args.env}: return {planned:.1f} with planning, and {random:.1f} with random actions.")
    return planned, random


if __name__ == "__main__":
    main()
