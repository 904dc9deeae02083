"""PPO on a Pool: the policy acts for one batch of envs while the others are stepping.

python examples/ppo_pool.py
python examples/ppo_pool.py --env HalfCheetah-v5 --num-envs 32 --batch-size 16 --steps 500000 \
    --rollout 2048 --learning-rate 6e-4
"""

import argparse
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import vecenv


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--env", default="CartPole-v1", help="a Gymnasium id with vector observations")
    option("--num-envs", type=int, default=16, help="envs in the pool")
    option("--batch-size", type=int, default=8, help="envs that the policy acts for at once")
    option("--ordered", action="store_true", help="take envs in rotation, so that a run repeats")
    option("--seed", type=int, default=0, help="for the envs, the weights and the actions")
    option("--steps", type=int, default=100_000, help="env steps in all")
    option("--rollout", type=int, default=512, help="steps of all envs together between updates")
    option("--epochs", type=int, default=8, help="passes over each rollout")
    option("--minibatch", type=int, default=256, help="steps in a gradient step")
    option("--learning-rate", type=float, default=2e-3, help="at the start; it falls to 0")
    option("--gamma", type=float, default=0.99, help="the discount")
    option("--lam", type=float, default=0.95, help="the lambda of the advantage estimate")
    option("--clip", type=float, default=0.2, help="how far an update may move a probability")
    option("--curve", default="curve-pool.png", help="where to save the learning curve")
    args = parser.parse_args(argv)
    if min(args.epochs, args.minibatch) < 1:
        parser.error("--epochs and --minibatch must be at least 1")
    if not 1 <= args.batch_size <= args.num_envs <= args.rollout <= args.steps:
        parser.error("there must be 1 <= --batch-size <= --num-envs <= --rollout <= --steps")
    return args


def mlp(inputs, outputs, last_gain):
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        inputs = observation_space.shape[0]
        outputs = action_space.n if self.discrete else action_space.shape[0]
        self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        self.log_std = None if self.discrete else nn.Parameter(torch.full((outputs,), -0.5))

    def policy(self, observations):
        out = self.actor(observations)
        if self.discrete:
            return Categorical(logits=out, validate_args=False)
        spread = Normal(out, self.log_std.exp(), validate_args=False)
        return Independent(spread, 1, validate_args=False)

    def value(self, observations):
        return self.critic(observations).squeeze(-1)

    @torch.no_grad()
    def act(self, observations):
        policy = self.policy(torch.from_numpy(observations))
        actions = policy.sample()
        return actions.numpy(), policy.log_prob(actions).numpy()


class Rows(NamedTuple):
    """What `recv` returned and what was sent back, in order of arrival. Fast envs have more rows.

    A row's reward and flags are the results of the action in the same env's *previous* row.
    """

    env_id: np.ndarray
    observation: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    action: np.ndarray
    log_prob: np.ndarray


def collect(pool, act, count, unfinished=None):
    """Add at least `count` rows to those of the last rollout whose actions were still in flight."""
    batches, space = [] if unfinished is None else [unfinished], pool.single_action_space
    for _ in range(-(-count // pool.batch_size)):
        observation, reward, terminated, truncated, info = pool.recv()
        observation = observation.astype(np.float32)
        action, log_prob = act(observation)
        bounded = isinstance(space, gym.spaces.Box)
        pool.send(action.clip(space.low, space.high) if bounded else action, info["env_id"])
        row = info["env_id"], observation, reward, terminated, truncated, action, log_prob
        batches.append(row)
    return Rows(*map(np.concatenate, zip(*batches, strict=True)))


def estimate_advantages(rows, values, gamma, lam):
    """Each row's advantage, whether it can be learnt from, and whether its action is in flight."""
    ended = rows.terminated | rows.truncated
    advantages, in_flight = np.zeros(len(values), np.float32), np.zeros(len(values), bool)
    following = {}  # Going backwards: by env, the row that holds the results of this one's action.
    for row, env in reversed(list(enumerate(rows.env_id.tolist()))):
        result, following[env] = following.get(env), row
        if result is None:
            in_flight[row] = True
        elif not ended[row]:  # The action after an end only resets the env, and keeps advantage 0.
            # An ending row holds the episode's last observation, so its value is what a truncated
            # episode would have gone on to earn. Its advantage, 0, stops the sum.
            future = 0.0 if rows.terminated[result] else values[result]
            error = rows.reward[result] + gamma * future - values[row]
            advantages[row] = error + gamma * lam * advantages[result]
    return advantages, ~ended & ~in_flight, in_flight


def finished_returns(rows, totals):
    """The returns of the episodes that end in these rows. `totals` keeps each env's so far."""
    returns, ended = [], rows.terminated | rows.truncated
    for env, reward, end in zip(rows.env_id, rows.reward, ended, strict=True):
        totals[env] += reward
        if end:
            returns.append(totals[env])
            totals[env] = 0.0
    return returns


def update(agent, optimizer, args, observations, actions, old_log_probs, advantages, targets):
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    parts = -(-len(actions) // args.minibatch)
    for _ in range(args.epochs):
        for rows in torch.randperm(len(actions)).chunk(parts):
            log_probs = agent.policy(observations[rows]).log_prob(actions[rows])
            ratio, advantage = (log_probs - old_log_probs[rows]).exp(), advantages[rows]
            clipped = ratio.clamp(1 - args.clip, 1 + args.clip)
            gain = torch.minimum(ratio * advantage, clipped * advantage).mean()
            error = (agent.value(observations[rows]) - targets[rows]).square().mean()
            optimizer.zero_grad()
            (0.5 * error - gain).backward()
            # Each on its own, or the critic's large errors would shrink the actor's steps.
            nn.utils.clip_grad_norm_(agent.actor.parameters(), 0.5)
            nn.utils.clip_grad_norm_(agent.critic.parameters(), 0.5)
            optimizer.step()


def train(pool, args):
    """Returns (step, return) by episode."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The other cores are stepping envs.
    agent = Agent(pool.single_observation_space, pool.single_action_space)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    pool.async_reset(seed=args.seed)
    totals, unfinished, episodes, step = np.zeros(pool.num_envs), None, [], 0

    with Progress() as progress:
        bar = progress.add_task(args.env, total=args.steps)
        while step < args.steps:
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
            rows = collect(pool, agent.act, args.rollout, unfinished)
            new = slice(0 if unfinished is None else len(unfinished.env_id), None)
            step += len(rows.env_id[new])
            returns = finished_returns(Rows(*(column[new] for column in rows)), totals)
            episodes += [(step, total) for total in returns]

            with torch.no_grad():
                values = agent.value(torch.from_numpy(rows.observation)).numpy()
            advantages, usable, in_flight = estimate_advantages(rows, values, args.gamma, args.lam)
            # These join the next rollout, with the log-probabilities of the policy that chose them.
            unfinished = Rows(*(column[in_flight] for column in rows))
            batch = rows.observation, rows.action, rows.log_prob, advantages, advantages + values
            if usable.any():
                update(agent, optimizer, args, *(torch.from_numpy(part[usable]) for part in batch))
            progress.update(bar, completed=step, description=f"{args.env}: {report(episodes)}")
    return episodes


def report(episodes):
    recent = [total for _, total in episodes[-20:]]
    return f"return {np.mean(recent):.1f} (last {len(recent)} episodes)" if recent else "no episode"


def save_curve(episodes, title, path):
    steps, returns = np.reshape(episodes, (-1, 2)).T
    means = [returns[max(0, end - 19) : end + 1].mean() for end in range(len(returns))]
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"title": title, "xlabel": "env steps", "ylabel": "return"})
    axes.plot(steps, returns, ".", color="lightsteelblue", markersize=3, label="episode")
    axes.plot(steps, means, label="mean of 20")
    axes.legend(loc="lower right")
    figure.savefig(path)


def main(argv=None):
    args = parse_arguments(argv)
    env_fns = [partial(gym.make, args.env)] * args.num_envs
    with vecenv.Pool(env_fns, args.batch_size, ordered=args.ordered) as pool:
        episodes = train(pool, args)
    save_curve(episodes, f"PPO with a Pool on {args.env}", args.curve)
    print(f"{args.env}: {report(episodes)}. The curve is in {args.curve}.")
    return episodes


if __name__ == "__main__":
    main()
