"""The collector against its limit, a step loop and its peers.

    python -m benchmarks.collecting NAME... [--rounds N]

Figures are medians of alternating rounds. `torchrl` needs the Python of .venv-trainers.
"""

import argparse
import contextlib
import io
import runpy
import statistics
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import vecenv
from benchmarks.overheads import megabytes
from benchmarks.step_loop import StepLoop
from benchmarks.workloads import cleanrl_mujoco
from vecenv.envs import AtariEnv
from vecenv.tools.bench import Acting, Target, line_up, measure, summarise
from vecenv.tools.rounds import random_actions, stepping, timed

STEPS = 128
PPO = "--env HalfCheetah-v5 --num-envs 16 --normalize --rollout 128 --learning-rate 6e-4"
cartpole, cheetah = partial(gym.make, "CartPole-v1"), partial(gym.make, "HalfCheetah-v5")


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Agent(nn.Module):
    """As CleanRL's PPO acts: two networks and a distribution, with its entropy, in every step."""

    def __init__(self, env_fn):
        super().__init__()
        with env_fn() as env:
            inputs, outputs = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
            self.discrete = isinstance(env.action_space, gym.spaces.Discrete)
        self.actor, self.critic = mlp(inputs, outputs), mlp(inputs, 1)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def forward(self, observations):
        observations = torch.as_tensor(observations, dtype=torch.float32)
        out = self.actor(observations)
        choice = Categorical(logits=out) if self.discrete else Normal(out, self.log_std.exp())
        actions = choice.sample()
        log_probs, entropy = choice.log_prob(actions), choice.entropy()
        if not self.discrete:
            log_probs, entropy = log_probs.sum(-1), entropy.sum(-1)
        return actions, log_probs, entropy, self.critic(observations)


def act(agent, observations):
    actions, log_probs, _, values = agent(observations)
    return actions, {"log_probs": log_probs, "values": values}


@contextlib.contextmanager
def collecting(env_fn, count, params, policy=act, steps=STEPS, **options):
    with vecenv.Collector([env_fn] * count, policy, steps, **options) as collector:
        yield timed(lambda: collector.collect(params), count * steps)


@contextlib.contextmanager
def looping(env_fn, count, agent, **options):
    """A step loop that stores nothing."""
    envs = vecenv.AsyncVectorEnv([env_fn] * count, autoreset_mode="SameStep", copy=False, **options)
    with stepping(envs, lambda observations: agent(observations)[0].numpy()) as run:
        yield torch.inference_mode()(run)


@contextlib.contextmanager
def filling(env_fn, count, agent):
    loop = StepLoop(vecenv.AsyncVectorEnv, [env_fn] * count, act, STEPS, seed=0)
    with contextlib.closing(loop):
        yield timed(lambda: loop.collect(agent), count * STEPS)


class LoopHolder(gym.Env):
    """Makes its worker the pinned process of one step loop."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def reset(self, **_):
        return 0, {}

    def start(self, *arguments):
        self.stack = contextlib.ExitStack()
        self.run = self.stack.enter_context(looping(*arguments, num_workers=0))


@contextlib.contextmanager
def limit(env_fn, count, agent):
    with vecenv.AsyncVectorEnv([LoopHolder] * count) as envs:
        cores = len(envs.workers)
    with vecenv.AsyncVectorEnv([LoopHolder] * cores, num_workers=cores) as holders:
        holders.reset()
        holders.call("start", env_fn, count // cores, agent)
        yield lambda seconds: sum(holders.call("run", seconds))


def compare(lineup, rounds, seconds):
    """Print each contender's speed, and the collector's as a multiple of it."""
    results = summarise(measure(lineup, rounds, seconds))
    for name, result in results.items():
        ratio = results["collector"]["times"].get(name, 1)
        print(f"  {name}: {result['steps_per_second']:,.0f} steps/s; collector x {ratio:.2f}")


def against_limit(env_fn, count, options):
    agent = Agent(env_fn)
    starts = {"collector": collecting, "limit": limit, "step loop that fills a batch": filling}
    starts["step loop that stores nothing"] = looping
    lineup = {name: partial(start, env_fn, count, agent) for name, start in starts.items()}
    compare(lineup, options.rounds, 0.4)


@contextlib.contextmanager
def torchrl_collecting(agent, kind, workers, inner):
    """16 HalfCheetahs. TorchRL is spared the copying of new weights, which our side does."""
    from tensordict.nn import TensorDictModule
    from torchrl import collectors, envs

    def make():
        count = 16 // workers
        if inner == "SerialEnv":
            return envs.SerialEnv(count, lambda: envs.GymWrapper(cheetah()))
        if inner == "one env":
            return envs.GymWrapper(cheetah())
        mode = inner.removeprefix("SyncVectorEnv, autoreset ")
        return envs.GymWrapper(gym.vector.SyncVectorEnv([cheetah] * count, autoreset_mode=mode))

    torch.multiprocessing.set_start_method("fork", force=True)
    overlaps = kind == "MultiAsyncCollector"
    calls = (
        workers if overlaps else 1
    )  # The asynchronous class yields one worker's steps at a time.
    collector = getattr(collectors, kind)(
        [make] * workers,
        TensorDictModule(agent, ["observation"], ["action", "log_prob", "entropy", "value"]),
        frames_per_batch=16 * STEPS // calls,
        auto_register_policy_transforms=False,
    )
    batches = iter(collector)
    run = timed(lambda: [next(batches) for _ in range(calls)], 16 * STEPS)

    def run_alone(seconds):
        """Batches made between rounds don't count, and the next round gets idle cores."""
        run(0)
        rate = run(seconds)
        time.sleep(1.5 * 16 * STEPS / rate)
        return rate

    try:
        yield run_alone if overlaps else run
    finally:
        collector.shutdown()


def against_torchrl(options):
    agent = Agent(cheetah)
    lineup = {"collector": partial(collecting, cheetah, 16, agent)}
    for kind, workers, inner in [
        ("MultiSyncCollector", 2, "SyncVectorEnv, autoreset Disabled"),
        ("MultiAsyncCollector", 2, "SyncVectorEnv, autoreset Disabled"),
        ("MultiAsyncCollector", 2, "SyncVectorEnv, autoreset SameStep"),
        ("MultiSyncCollector", 4, "SyncVectorEnv, autoreset Disabled"),
        ("MultiSyncCollector", 2, "SerialEnv"),
        ("MultiSyncCollector", 16, "one env"),
    ]:
        name = f"{kind}, {workers} workers with {inner}"
        lineup[name] = partial(torchrl_collecting, agent, kind, workers, inner)
    compare(lineup, options.rounds, 0.5)


def against_envpool(options):
    def sleepy(_, observations):
        time.sleep(0.002)
        return next(actions)

    breakout, actions = partial(AtariEnv, "breakout"), random_actions(gym.spaces.Discrete(4), 8)
    peers = line_up(Target("Breakout-v5", {}, breakout), 16, None, None, ["envpool"], Acting(0.002))
    lineup = {"collector": partial(collecting, breakout, 16, None, sleepy, policy_in="caller")}
    lineup |= {name: peers[name] for name in ("EnvPool sync", "EnvPool async")}
    compare(lineup, options.rounds, 0.6)


class Uneven(gym.Wrapper):
    """A step sleeps 2 ms, or in one step of twenty 20 ms."""

    def step(self, action):
        time.sleep(0.02 if self.np_random.random() < 0.05 else 0.002)
        return self.env.step(action)


def uneven_steps(options):
    """With 32 workers on few cores, the torch agent's CPU time hides the waiting, so try both."""

    def uneven():
        return Uneven(cartpole())

    def at_random(_, observations):
        return np.random.randint(2, size=len(observations))

    @contextlib.contextmanager
    def noting_cpu(policy, notes):
        with collecting(uneven, 32, agent, policy, steps=200, num_workers=32) as run:

            def one_rollout(_seconds):
                began, rate = time.process_time(), run(0)
                notes.append(time.process_time() - began)
                return rate

            yield one_rollout

    agent, cpu = Agent(cartpole), {"torch agent": [], "random actions": []}
    lineup = {
        "torch agent": partial(noting_cpu, act, cpu["torch agent"]),
        "random actions": partial(noting_cpu, at_random, cpu["random actions"]),
        "step loop, torch agent": partial(looping, uneven, 32, agent, num_workers=32),
    }
    for name, rates in measure(lineup, options.rounds, 1).items():
        print(f"  {name}: {32_000 / statistics.median(rates):.1f} ms a step")
    for name, notes in cpu.items():
        print(f"  {name}: {statistics.median(notes[1:]):.3f} s of the caller's CPU per 200 steps")


def growth(options):
    """Memory is what all the processes hold with a batch, beyond that for 2 envs and 1 step."""

    def memory(count, steps):
        with vecenv.Collector([cartpole] * count, act, steps) as collector:
            _held = [collector.collect(agent) for _ in range(2)][-1]
            return megabytes()

    agent, sizes = Agent(cartpole), [(256, 256), (256, 2560), (2560, 256)]
    least = memory(2, 1)
    held = [memory(*size) - least for size in sizes]
    lineup = {
        (n, steps): partial(collecting, cartpole, n, agent, steps=steps) for n, steps in sizes
    }
    rates = measure(lineup, options.rounds, 0.3)
    for (count, steps), more in zip(sizes, held, strict=True):
        seconds = count * steps / statistics.median(rates[count, steps])
        print(f"  {count} CartPoles, {steps} steps: {seconds:.3f} s, {more:.0f} MiB more")


def training(options):
    """The PPO example, from building its envs to closing them. Each seed is a round."""
    ppo = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo.py"))
    starts = {
        "collector": partial(vecenv.Collector, lag=1),
        "SyncVectorEnv": partial(StepLoop, gym.vector.SyncVectorEnv),
    }
    torch.optim.Adam(
        [torch.zeros(1)]
    )  # The first optimizer takes a second to import more of torch.
    for seed in options.seeds:
        args = ppo["parse_arguments"](f"{PPO} --steps {options.steps} --seed {seed}".split())
        env_fns, seconds = [partial(ppo["make_env"], args)] * args.num_envs, {}
        for name in reversed(starts) if seed % 2 else starts:
            began = time.perf_counter()
            source = starts[name](env_fns, ppo["act"], args.rollout, seed=seed)
            with contextlib.closing(source), contextlib.redirect_stdout(io.StringIO()):
                episodes = ppo["train"](source, args)
            seconds[name] = time.perf_counter() - began
            last = np.mean([total for _, total in episodes[-args.num_envs :]])
            print(f"  seed {seed}, {name}: {seconds[name]:.1f} s, last return {last:.0f}")
        print(f"  seed {seed}: {seconds['collector'] / seconds['SyncVectorEnv']:.2f} of the time")


CASES = {
    "cheetah": partial(against_limit, cleanrl_mujoco, 16),
    "cartpole": partial(against_limit, cartpole, 64),
    "torchrl": against_torchrl,
    "ppo": training,
    "breakout": against_envpool,
    "uneven": uneven_steps,
    "growth": growth,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--steps", type=int, default=200_000, help="in each run of ppo")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for ppo")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.names:
        print(f"{name}:", flush=True)
        CASES[name](options)


if __name__ == "__main__":
    main()
