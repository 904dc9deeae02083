"""PPO with a convolutional network, on a ViZDoom scenario or an Atari game.

python examples/ppo_pixels.py
python examples/ppo_pixels.py --game pong --steps 5000000 --gamma 0.99 --entropy 0.01
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import nn
from torch.distributions import Categorical

import vecenv
from vecenv.envs import AtariEnv


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--game", default="VizdoomBasic-v1", help="a ViZDoom id, or an Atari ROM such as pong")
    option("--num-envs", type=int, default=8, help="envs stepped together")
    option("--seed", type=int, default=0, help="for the envs, the weights and the actions")
    option("--steps", type=int, default=40_000, help="env steps in all")
    option("--rollout", type=int, default=32, help="steps of each env between updates")
    option("--epochs", type=int, default=3, help="passes over each rollout")
    option("--minibatch", type=int, default=64, help="steps in a gradient step")
    option("--learning-rate", type=float, default=5e-4, help="at the start; it falls to 0")
    option("--gamma", type=float, default=0.95, help="the discount")
    option("--lam", type=float, default=0.95, help="the lambda of the advantage estimate")
    option("--clip", type=float, default=0.2, help="how far an update may move a probability")
    option("--entropy", type=float, default=0.05, help="the bonus for exploring")
    option("--device", default="cpu", help="for the network, such as cuda")
    option("--curve", default="curve-pixels.png", help="where to save the learning curve")
    args = parser.parse_args(argv)
    if min(args.num_envs, args.rollout, args.epochs, args.minibatch) < 1:
        parser.error("--num-envs, --rollout, --epochs and --minibatch must be at least 1")
    if args.steps < args.num_envs * args.rollout:
        parser.error("--steps must cover one rollout: at least --num-envs times --rollout")
    return args


def make_env(game):
    """Runs in a worker. Frames are made small there, so that less has to be copied."""
    if not game.startswith("Vizdoom"):
        return AtariEnv(game)
    import cv2
    import vizdoom

    def shrink(observation):
        screen = cv2.resize(observation["screen"], (64, 48), interpolation=cv2.INTER_AREA)
        return screen.transpose(2, 0, 1)

    env = gym.make(
        f"vizdoom.gymnasium_wrapper:{game}",
        frame_skip=10,
        screen_resolution=vizdoom.ScreenResolution.RES_160X120,
    )
    space = gym.spaces.Box(0, 255, (3, 48, 64), np.uint8)
    return gym.wrappers.TransformObservation(env, shrink, space)


def scale(rewards, game):
    """What is learnt from. The curve shows the game's own score."""
    return rewards / 100 if game.startswith("Vizdoom") else np.sign(rewards)


class Agent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        channels = observation_space.shape[0]
        self.eyes = nn.Sequential(
            nn.Conv2d(channels, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
        )
        features = self.eyes(torch.zeros(observation_space.shape)).numel()
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(features, 256), nn.ReLU())
        self.actor, self.critic = nn.Linear(256, action_space.n), nn.Linear(256, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                gain = {self.actor: 0.01, self.critic: 1.0}.get(layer, 2**0.5)
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)

    def forward(self, frames):
        # Each observation gets mean 0 and variance 1, which brings out detail in a dark game.
        hidden = self.hidden(self.eyes(nn.functional.layer_norm(frames.float(), frames.shape[1:])))
        return Categorical(logits=self.actor(hidden), validate_args=False), self.critic(hidden)[
            :, 0
        ]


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


def update(agent, optimizer, args, frames, actions, old_log_probs, advantages, targets):
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    parts = -(-len(actions) // args.minibatch)
    for _ in range(args.epochs):
        for rows in torch.randperm(len(actions)).chunk(parts):
            policy, values = agent(frames[rows])
            ratio = (policy.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            clipped, advantage = ratio.clamp(1 - args.clip, 1 + args.clip), advantages[rows]
            gain = torch.minimum(ratio * advantage, clipped * advantage).mean()
            error = (values - targets[rows]).square().mean()
            optimizer.zero_grad()
            (0.5 * error - gain - args.entropy * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(envs, args):
    """Train on any Gymnasium vector env in next-step mode. Returns (step, return) by episode."""
    torch.manual_seed(args.seed)
    agent = Agent(envs.single_observation_space, envs.single_action_space).to(args.device)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    tensor = partial(torch.as_tensor, device=args.device)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)

    shape = (args.rollout, envs.num_envs)
    frames = np.zeros((args.rollout, *envs.observation_space.shape), np.uint8)
    actions = np.zeros(shape, np.int64)
    log_probs, rewards = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    values = np.zeros((args.rollout + 1, envs.num_envs), np.float32)
    terminated, truncated, real = (np.zeros(shape, bool) for _ in range(3))
    observation, _ = envs.reset(seed=args.seed)
    ended, episodes, step = np.zeros(envs.num_envs, bool), [], 0

    with Progress() as progress:
        bar = progress.add_task(args.game, total=args.steps // rewards.size * rewards.size)
        for _ in range(args.steps // rewards.size):
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
            for t in range(args.rollout):
                with torch.no_grad():
                    policy, value = agent(tensor(observation))
                    action = policy.sample()
                frames[t], actions[t] = observation, action.cpu().numpy()
                log_probs[t], values[t] = policy.log_prob(action).cpu().numpy(), value.cpu().numpy()
                observation, reward, terminated[t], truncated[t], info = envs.step(actions[t])
                rewards[t] = scale(reward, args.game)
                # The step after an end only resets the env, and ignores its action.
                real[t], ended = ~ended, terminated[t] | truncated[t]
                step += envs.num_envs
                if "episode" in info:
                    episodes += [(step, total) for total in info["episode"]["r"][ended]]

            with torch.no_grad():
                values[-1] = agent(tensor(observation))[1].cpu().numpy()
            advantages = estimate_advantages(
                rewards, values, terminated, truncated, args.gamma, args.lam
            )
            batch = frames, actions, log_probs, advantages, advantages + values[:-1]
            if real.any():
                update(agent, optimizer, args, *(tensor(part[real]) for part in batch))
            progress.update(bar, completed=step, description=f"{args.game}: {report(episodes)}")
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
    axes.legend(loc="lower right")
    figure.savefig(path)


def main(argv=None):
    args = parse_arguments(argv)
    with vecenv.AsyncVectorEnv([partial(make_env, args.game)] * args.num_envs) as envs:
        episodes = train(envs, args)
    save_curve(episodes, f"PPO on {args.game}", args.curve)
    print(f"{args.game}: {report(episodes)}. The curve is in {args.curve}.")
    return episodes


if __name__ == "__main__":
    main()
