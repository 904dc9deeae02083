"""PPO on vecenv's drop-in vector env, for discrete and continuous actions.

python examples/ppo.py
python examples/ppo.py --env HalfCheetah-v5 --num-envs 16 --steps 500000 --normalize \
    --rollout 128 --minibatch 256 --epochs 8 --learning-rate 6e-4
"""

import argparse
import os
import pickle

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
    option("--num-envs", type=int, default=8, help="envs stepped together")
    option("--seed", type=int, default=0, help="for the envs, the weights and the actions")
    option("--steps", type=int, default=100_000, help="env steps in all")
    option("--rollout", type=int, default=64, help="steps of each env between updates")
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


def estimate_advantages(rewards, values, terminated, truncated, gamma, lam):
    """Row t holds the results of action t. `values` has one more row, for the last observation.

    Under next-step autoreset, an ending step returns the episode's own last observation. So
    `values[t + 1]` is what a truncated episode would have gone on to earn.
    """
    errors = rewards + gamma * values[1:] * ~terminated - values[:-1]
    carried = gamma * lam * ~(terminated | truncated)
    advantages, later = np.zeros_like(errors), 0.0
    for t in reversed(range(len(errors))):
        advantages[t] = later = errors[t] + carried[t] * later
    return advantages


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


def save_checkpoint(path, envs, agent, optimizer, progress):
    state = {
        "envs": vecenv.state_dict(envs),
        "agent": agent.state_dict(),
        "optimizer": optimizer.state_dict(),
        "torch": torch.get_rng_state(),
        "progress": pickle.dumps(progress),
    }
    torch.save(state, f"{path}.new")
    os.replace(f"{path}.new", path)  # A kill leaves the old file or the new one, never half.


def load_checkpoint(path, envs, agent, optimizer):
    state = torch.load(path)
    agent.load_state_dict(state["agent"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["torch"])
    return vecenv.load_state_dict(envs, state["envs"]), pickle.loads(state["progress"])


def train(envs, args):
    """Train on any Gymnasium vector env in next-step mode. Returns (step, return) by episode."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # These networks are too small to gain from more.
    space = envs.single_action_space
    agent = Agent(envs.single_observation_space, space)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    if args.normalize:
        envs = gym.wrappers.vector.NormalizeObservation(envs)
        envs = gym.wrappers.vector.NormalizeReward(envs, args.gamma)

    shape = (args.rollout, envs.num_envs)
    observations = np.zeros((args.rollout + 1, *envs.observation_space.shape), np.float32)
    rewards = np.zeros(shape, np.float32)
    terminated, truncated, real = (np.zeros(shape, bool) for _ in range(3))
    observations[-1], _ = envs.reset(seed=args.seed)
    ended = np.zeros(envs.num_envs, bool)
    seen, episodes, step = torch.from_numpy(observations), [], 0
    if args.checkpoint and os.path.exists(args.checkpoint):
        observations[-1], reached = load_checkpoint(args.checkpoint, envs, agent, optimizer)
        ended, episodes, step = reached

    with Progress() as progress:
        bar = progress.add_task(args.env, total=args.steps // rewards.size * rewards.size)
        for _ in range((args.steps - step) // rewards.size):
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
            observations[0], chosen = observations[-1], []
            for t in range(args.rollout):
                with torch.no_grad():
                    chosen.append(agent.policy(seen[t]).sample())
                action = chosen[t].numpy()
                if not agent.discrete:
                    action = action.clip(space.low, space.high)
                observations[t + 1], rewards[t], terminated[t], truncated[t], info = envs.step(
                    action
                )
                # The step after an end only resets the env, and ignores its action.
                real[t], ended = ~ended, terminated[t] | truncated[t]
                step += envs.num_envs
                if "episode" in info:
                    episodes += [(step, total) for total in info["episode"]["r"][ended]]

            actions = torch.stack(chosen)
            with torch.no_grad():
                values, log_probs = agent.value(seen), agent.policy(seen[:-1]).log_prob(actions)
            advantages = torch.from_numpy(
                estimate_advantages(
                    rewards, values.numpy(), terminated, truncated, args.gamma, args.lam
                )
            )
            batch = seen[:-1], actions, log_probs, advantages, advantages + values[:-1]
            if real.any():
                update(agent, optimizer, args, *(part[torch.from_numpy(real)] for part in batch))
            if args.checkpoint:
                save_checkpoint(args.checkpoint, envs, agent, optimizer, (ended, episodes, step))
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
    with vecenv.make_vec(args.env, args.num_envs, "async") as envs:
        episodes = train(envs, args)
    save_curve(episodes, f"PPO on {args.env}", args.curve)
    print(f"{args.env}: {report(episodes)}. The curve is in {args.curve}.")
    return episodes


if __name__ == "__main__":
    main()
