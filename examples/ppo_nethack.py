"""PPO on NetHack: Dict observations, workers that restart after a crash, and timings in the log.

python examples/ppo_nethack.py

To see a restart, kill one of the workers, whose pids it prints, while it runs.
"""

import argparse
import json
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import nn
from torch.distributions import Categorical

import vecenv
from vecenv.envs import SeedNetHack

VIEW = 9  # The agent sees this many squares across, with the hero in the middle.


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--env", default="NetHackScore-v0", help="an NLE task other than NetHackChallenge")
    option("--num-envs", type=int, default=16, help="envs stepped together")
    option("--seed", type=int, default=0, help="for the envs, the weights and the actions")
    option("--steps", type=int, default=1_000_000, help="env steps in all")
    option("--episode-steps", type=int, default=1000, help="steps before a game is truncated")
    option("--rollout", type=int, default=64, help="steps of each env between updates")
    option("--epochs", type=int, default=2, help="passes over each rollout")
    option("--minibatch", type=int, default=256, help="steps in a gradient step")
    option("--learning-rate", type=float, default=1e-3, help="at the start; it falls to 0")
    option("--gamma", type=float, default=0.99, help="the discount")
    option("--lam", type=float, default=0.95, help="the lambda of the advantage estimate")
    option("--clip", type=float, default=0.2, help="how far an update may move a probability")
    option("--entropy", type=float, default=0.01, help="the bonus for exploring")
    option("--log", default="nethack.jsonl", help="gets one line of JSON for each update")
    option("--curve", default="curve-nethack.png", help="where to save the learning curve")
    args = parser.parse_args(argv)
    if min(args.num_envs, args.rollout, args.epochs, args.minibatch) < 1:
        parser.error("--num-envs, --rollout, --epochs and --minibatch must be at least 1")
    if args.steps < args.num_envs * args.rollout:
        parser.error("--steps must cover one rollout: at least --num-envs times --rollout")
    return args


def make_env(env_id, episode_steps):
    """Runs in a worker. With only two of NLE's keys, an observation is 3.5 kB and not 150."""
    env = gym.make(
        f"nle:{env_id}",
        observation_keys=("glyphs", "blstats"),
        fix_moon_phase=True,
        max_episode_steps=episode_steps,
    )
    return SeedNetHack(env)


class Agent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.outside = int(observation_space["glyphs"].high.max()) + 1  # For squares off the map.
        self.glyphs = nn.Embedding(self.outside + 1, 8)
        features = VIEW * VIEW * 8 + observation_space["blstats"].shape[0]
        self.hidden = nn.Sequential(
            nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        )
        self.actor, self.critic = nn.Linear(128, action_space.n), nn.Linear(128, 1)

    def look(self, observation):
        """From a Dict of batches: the glyphs around each hero, and each status line."""
        margin = (VIEW // 2, VIEW // 2)
        padded = np.pad(
            observation["glyphs"], ((0, 0), margin, margin), constant_values=self.outside
        )
        views = np.lib.stride_tricks.sliding_window_view(padded, (VIEW, VIEW), (1, 2))
        status = observation["blstats"]
        around = views[np.arange(len(status)), status[:, 1], status[:, 0]]
        return torch.from_numpy(around).long(), torch.from_numpy(status).float().asinh() / 4

    def forward(self, around, status):
        hidden = self.hidden(torch.cat([self.glyphs(around).flatten(-3), status], -1))
        policy = Categorical(logits=self.actor(hidden), validate_args=False)
        return policy, self.critic(hidden).squeeze(-1)


def estimate_advantages(rewards, values, terminated, truncated, real, gamma, lam):
    """Row t holds the results of action t. `values` has one more row, for the last observation.

    Under next-step autoreset, an ending step returns the episode's own last observation. So
    `values[t + 1]` is what a truncated episode would have gone on to earn. A step that is not
    `real` has advantage 0, so the one before a crash is bootstrapped in the same way.
    """
    errors = (rewards + gamma * values[1:] * ~terminated - values[:-1]) * real
    carried = gamma * lam * ~(terminated | truncated) * real
    advantages, later = np.zeros_like(errors), 0.0
    for t in reversed(range(len(errors))):
        advantages[t] = later = errors[t] + carried[t] * later
    return advantages


def update(agent, optimizer, args, around, status, actions, old_log_probs, advantages, targets):
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    parts = -(-len(actions) // args.minibatch)
    for _ in range(args.epochs):
        for rows in torch.randperm(len(actions)).chunk(parts):
            policy, values = agent(around[rows], status[rows])
            ratio = (policy.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            clipped, advantage = ratio.clamp(1 - args.clip, 1 + args.clip), advantages[rows]
            gain = torch.minimum(ratio * advantage, clipped * advantage).mean()
            error = (values - targets[rows]).square().mean()
            optimizer.zero_grad()
            (0.5 * error - gain - args.entropy * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(envs, args, log):
    """Returns (step, return) by episode, and writes a line to `log` after each update."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # This network is too small to gain from more.
    agent = Agent(envs.single_observation_space, envs.single_action_space)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)

    shape = (args.rollout, envs.num_envs)
    rewards = np.zeros(shape, np.float32)
    terminated, truncated, real = (np.zeros(shape, bool) for _ in range(3))
    seen = [agent.look(envs.reset(seed=args.seed)[0])]
    ended, totals, episodes, step = np.zeros(envs.num_envs, bool), np.zeros(envs.num_envs), [], 0

    with Progress() as progress:
        bar = progress.add_task(args.env, total=args.steps // rewards.size * rewards.size)
        for _ in range(args.steps // rewards.size):
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
            seen, chosen = seen[-1:], []
            for t in range(args.rollout):
                with torch.no_grad():
                    chosen.append(agent(*seen[t])[0].sample())
                observation, reward, terminated[t], truncated[t], info = envs.step(chosen[t])
                seen.append(agent.look(observation))
                rewards[t] = np.tanh(reward / 10)
                # A crash shows as a truncation with `restarted` in its info. Its action was never
                # played, and nor is the action after any end, which only resets the env.
                crashed = info.get("restarted", np.zeros(envs.num_envs, bool))
                real[t], ended = ~ended & ~crashed, terminated[t] | truncated[t]
                step += envs.num_envs
                totals += reward
                episodes += [(step, total) for total in totals[ended & ~crashed]]
                totals[ended] = 0.0

            around, status = map(torch.stack, zip(*seen, strict=True))
            actions = torch.stack(chosen)
            with torch.no_grad():
                values = agent(around, status)[1]
                log_probs = agent(around[:-1], status[:-1])[0].log_prob(actions)
            advantages = torch.from_numpy(
                estimate_advantages(
                    rewards, values.numpy(), terminated, truncated, real, args.gamma, args.lam
                )
            )
            targets = advantages + values[:-1]
            batch = around[:-1], status[:-1], actions, log_probs, advantages, targets
            if real.any():
                update(agent, optimizer, args, *(part[torch.from_numpy(real)] for part in batch))

            line = {"step": step, "episodes": len(episodes), **envs.stats().as_dict(per_env=False)}
            if episodes:
                line["return"] = np.mean([total for _, total in episodes[-100:]])
            print(json.dumps(line), file=log, flush=True)
            progress.update(bar, completed=step, description=f"{args.env}: {report(episodes)}")
    return episodes


def report(episodes):
    recent = [total for _, total in episodes[-100:]]
    return f"return {np.mean(recent):.1f} (last {len(recent)} episodes)" if recent else "no episode"


def save_curve(episodes, title, path):
    steps, returns = np.reshape(episodes, (-1, 2)).T
    means = [returns[max(0, end - 99) : end + 1].mean() for end in range(len(returns))]
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"title": title, "xlabel": "env steps", "ylabel": "return"})
    axes.plot(steps, returns, ".", color="lightsteelblue", markersize=3, label="episode")
    axes.plot(steps, means, label="mean of 100")
    axes.legend(loc="upper left")
    figure.savefig(path)


def main(argv=None):
    args = parse_arguments(argv)
    env_fns = [partial(make_env, args.env, args.episode_steps)] * args.num_envs
    with (
        vecenv.AsyncVectorEnv(env_fns, on_failure="restart", step_timeout=30) as envs,
        open(args.log, "w") as log,
    ):
        print("Workers:", *(worker.pid for worker in envs.workers), flush=True)
        episodes = train(envs, args, log)
        print(envs.stats())
    save_curve(episodes, f"PPO on {args.env}", args.curve)
    print(f"{args.env}: {report(episodes)}. The curve is in {args.curve}.")
    return episodes


if __name__ == "__main__":
    main()
