"""PPO on a Collector, for discrete and continuous actions. The policy acts inside the workers.

python examples/ppo.py
python examples/ppo.py --env HalfCheetah-v5 --num-envs 16 --steps 500000 --normalize --lag 1 \
    --rollout 128 --learning-rate 6e-4
"""

import argparse
import os
from functools import partial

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
    option("--num-envs", type=int, default=8, help="envs that collect each rollout")
    option("--seed", type=int, default=0, help="for the envs, the weights and the actions")
    option("--steps", type=int, default=100_000, help="env steps in all")
    option("--rollout", type=int, default=64, help="steps of each env between updates")
    option("--lag", type=int, choices=(0, 1), default=0, help="1 collects during each update")
    option("--epochs", type=int, default=8, help="passes over each rollout")
    option("--minibatch", type=int, default=256, help="steps in a gradient step")
    option("--learning-rate", type=float, default=2e-3, help="at the start; it falls to 0")
    option("--gamma", type=float, default=0.99, help="the discount")
    option("--lam", type=float, default=0.95, help="the lambda of the advantage estimate")
    option("--clip", type=float, default=0.2, help="how far an update may move a probability")
    option("--normalize", action="store_true", help="scale observations and rewards")
    option("--curve", default="curve-ppo.png", help="where to save the learning curve")
    option("--checkpoint", help="a file to save to after each update, and to resume from")
    args = parser.parse_args(argv)
    if min(args.num_envs, args.rollout, args.epochs, args.minibatch) < 1:
        parser.error("--num-envs, --rollout, --epochs and --minibatch must be at least 1")
    if args.steps < args.num_envs * args.rollout:
        parser.error("--steps must cover one rollout: at least --num-envs times --rollout")
    return args


def make_env(args):
    # The returns that are reported come from this wrapper, so they are not scaled.
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env))
    if isinstance(env.action_space, gym.spaces.Box):
        env = gym.wrappers.ClipAction(env)
    if args.normalize:
        env = gym.wrappers.NormalizeObservation(env)
        env = gym.wrappers.TransformObservation(
            env, lambda observation: np.clip(observation, -10, 10), env.observation_space
        )
        env = gym.wrappers.NormalizeReward(env, args.gamma)
        env = gym.wrappers.ClipReward(env, -10, 10)
    return env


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


def tensor(array):
    return torch.as_tensor(array, dtype=torch.float32)


def act(agent, observations):
    """Runs in each worker, on its own envs, with a copy of the agent that `collect` was given."""
    policy = agent.policy(tensor(observations))
    actions = policy.sample()
    return actions, {"log_probs": policy.log_prob(actions)}


def estimate_advantages(batch, values, next_values, gamma, lam):
    """`next_values` are those of `batch.next_obs()`, which has each episode's last observation.

    So a truncated episode is credited with what it would have gone on to earn.
    """
    errors = batch.rewards + gamma * next_values * ~batch.terminated - values
    carried = gamma * lam * ~(batch.terminated | batch.truncated)
    advantages, later = np.zeros_like(errors), 0.0
    for t in reversed(range(len(errors))):
        advantages[t] = later = errors[t] + carried[t] * later
    return advantages


@torch.no_grad()
def prepare(agent, batch, args):
    """The observations, actions, log-probabilities, advantages and value targets, as flat rows."""
    observations, actions = tensor(batch.obs[:-1]), torch.from_numpy(batch.actions)
    values, next_values = agent.value(observations), agent.value(tensor(batch.next_obs()))
    advantages = tensor(
        estimate_advantages(batch, values.numpy(), next_values.numpy(), args.gamma, args.lam)
    )
    targets = values + advantages
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    # With --lag 1, the agent that acted is one update old. Clipping round that agent would undo the
    # last update, so clip round this one, and weight each action by how much likelier it has become
    # (Hilton et al., "Batch size-invariance for policy optimization"). With no lag, weights are 1.
    log_probs = agent.policy(observations).log_prob(actions)
    advantages *= (log_probs - tensor(batch.extras["log_probs"])).exp().clamp(max=2)
    return [part.flatten(0, 1) for part in (observations, actions, log_probs, advantages, targets)]


def update(agent, optimizer, args, observations, actions, old_log_probs, advantages, targets):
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


def save_checkpoint(path, collector, agent, optimizer, progress):
    state = {
        "collector": vecenv.state_dict(collector),  # With the envs, and any batch collected ahead.
        "agent": agent.state_dict(),
        "optimizer": optimizer.state_dict(),
        "torch": torch.get_rng_state(),
        "progress": progress,
    }
    torch.save(state, f"{path}.new")
    os.replace(f"{path}.new", path)  # A kill leaves the old file or the new one, never half.


def load_checkpoint(path, collector, agent, optimizer):
    state = torch.load(path)
    vecenv.load_state_dict(collector, state["collector"])
    agent.load_state_dict(state["agent"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["torch"])
    return state["progress"]


def train(collector, args):
    """Returns (step, return) by episode."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # These networks are too small to gain from more.
    agent = Agent(collector.single_observation_space, collector.single_action_space)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    episodes, step, batch_size = [], 0, args.rollout * collector.num_envs
    if args.checkpoint and os.path.exists(args.checkpoint):
        episodes, step = load_checkpoint(args.checkpoint, collector, agent, optimizer)

    with Progress() as progress:
        bar = progress.add_task(args.env, total=args.steps // batch_size * batch_size)
        while step + batch_size <= args.steps:
            batch = collector.collect(agent)
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
            update(agent, optimizer, args, *prepare(agent, batch, args))

            step += batch_size
            episodes += [(step, total) for total in batch.episodes.returns.tolist()]
            if args.checkpoint:
                save_checkpoint(args.checkpoint, collector, agent, optimizer, (episodes, step))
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
    env_fns = [partial(make_env, args)] * args.num_envs
    with vecenv.Collector(env_fns, act, args.rollout, seed=args.seed, lag=args.lag) as collector:
        episodes = train(collector, args)
    save_curve(episodes, f"PPO on {args.env}", args.curve)
    print(f"{args.env}: {report(episodes)}. The curve is in {args.curve}.")
    return episodes


if __name__ == "__main__":
    main()
