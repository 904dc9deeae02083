"""An env of your own: check it, tune it, train on it, and film all its copies at once.

python examples/custom_env.py
"""

import argparse
import math
import sys

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from rich.progress import Progress

import vecenv

EPISODE_STEPS = 50


class Forager(gym.Env):
    """Walks about a square field. Each berry that it reaches earns 1, and another grows."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    MOVES = np.array([[0.1, 0], [-0.1, 0], [0, 0.1], [0, -0.1]])

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(-1, 1, (2,))  # The way to the berry.
        self.action_space = gym.spaces.Discrete(len(self.MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Draw from self.np_random. With np.random here, vecenv.check would report a fault.
        self.position, self.berry = self.np_random.random((2, 2))
        return self.observe(), {}

    def step(self, action):
        self.position = (self.position + self.MOVES[action]).clip(0, 1)
        found = math.dist(self.position, self.berry) < 0.12
        if found:
            self.berry = self.np_random.random(2)
        return self.observe(), float(found), False, False, {}

    def observe(self):
        return (self.berry - self.position).astype(np.float32)

    def render(self):
        frame = np.full((72, 72, 3), (225, 240, 215), np.uint8)
        for place, colour in (self.berry, (200, 30, 60)), (self.position, (30, 60, 160)):
            x, y = (place * 64).astype(int)
            frame[y : y + 8, x : x + 8] = colour
        return frame


def make_env():
    return gym.wrappers.TimeLimit(Forager(render_mode="rgb_array"), EPISODE_STEPS)


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--num-envs", type=int, default=16, help="envs stepped together")
    option("--seed", type=int, default=0, help="for the envs, the weights and the actions")
    option("--steps", type=int, default=60_000, help="env steps in all")
    option("--tune-seconds", type=float, default=15.0, help="for finding the fastest settings")
    option("--learning-rate", type=float, default=0.02, help="of Adam")
    option("--gamma", type=float, default=0.8, help="the discount")
    option("--curve", default="curve-forager.png", help="where to save the learning curve")
    option("--video", default="forager.gif", help="where to save the film")
    args = parser.parse_args(argv)
    if args.num_envs < 2:
        parser.error("--num-envs must be at least 2: each env is compared with the others")
    if args.steps < args.num_envs * EPISODE_STEPS:
        parser.error(f"--steps must cover one episode each: --num-envs times {EPISODE_STEPS}")
    return args


class Agent(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))

    def policy(self, observations):
        logits = self(4 * torch.from_numpy(observations))
        return torch.distributions.Categorical(logits=logits, validate_args=False)

    @torch.no_grad()
    def act(self, observations):
        return self.policy(observations).sample().numpy()


def train(envs, agent, args):
    """REINFORCE. All episodes have one length, so each update plays one in every env."""
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate)
    shape = (EPISODE_STEPS, envs.num_envs)
    observations = np.zeros((*shape, 2), np.float32)
    actions, rewards = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    episodes = []
    with Progress() as progress:
        for update in progress.track(range(args.steps // rewards.size), description="Forager"):
            observation, _ = envs.reset(seed=None if update else args.seed)
            for t in range(EPISODE_STEPS):
                observations[t], actions[t] = observation, agent.act(observation)
                observation, rewards[t], _, _, _ = envs.step(actions[t])
            episodes += [((update + 1) * rewards.size, total) for total in rewards.sum(0)]

            ahead = rewards.copy()
            for t in reversed(range(EPISODE_STEPS - 1)):
                ahead[t] += args.gamma * ahead[t + 1]
            advantages = torch.from_numpy(ahead - ahead.mean(1, keepdims=True))
            log_probs = agent.policy(observations).log_prob(torch.from_numpy(actions))
            optimizer.zero_grad()
            (-log_probs * advantages).mean().backward()
            optimizer.step()
    return episodes


def tile(frames):
    """One picture of all the frames, in a grid as near square as can be."""
    framed = np.pad(frames, ((0, 0), (1, 1), (1, 1), (0, 0)))
    columns = math.ceil(math.sqrt(len(framed)))
    padded = np.pad(framed, ((0, -len(framed) % columns), (0, 0), (0, 0), (0, 0)))
    return np.vstack([np.hstack(row) for row in padded.reshape(-1, columns, *framed.shape[1:])])


def save_video(envs, agent, path):
    observation, _ = envs.reset()
    pictures = []
    for _ in range(EPISODE_STEPS):
        pictures.append(Image.fromarray(tile(envs.render())))
        observation, *_ = envs.step(agent.act(observation))
    milliseconds = 1000 / envs.metadata["render_fps"]
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=milliseconds, loop=0)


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
    torch.set_num_threads(1)  # This network is too small to gain from more.

    print("1. Is the env fit to be vectorised?")
    findings = vecenv.check(make_env)
    print(findings)
    if not findings.ok:
        sys.exit("Mend the faults above first.")

    print("\n2. How does it run fastest here, with a policy like ours?")
    tuning = vecenv.tune(make_env, args.num_envs, seconds=args.tune_seconds, policy=Agent().act)
    print(tuning)
    # This learner steps all envs together, so it takes the best setting that is not a Pool.
    configs = [tuning.pick, *(trial.config for trial in tuning.trials)]
    config = next(config for config in configs if config.batch_size is None)

    print(f"\n3. Training, with {config.keywords}. The results don't depend on that setting.")
    torch.manual_seed(args.seed)
    agent = Agent()
    with vecenv.AsyncVectorEnv([make_env] * args.num_envs, **config.keywords) as envs:
        episodes = train(envs, agent, args)
        save_video(envs, agent, args.video)
    save_curve(episodes, "REINFORCE on Forager", args.curve)
    berries = np.mean([total for _, total in episodes[-100:]])
    print(f"{berries:.1f} berries an episode. See {args.curve} and {args.video}.")
    return episodes


if __name__ == "__main__":
    main()
