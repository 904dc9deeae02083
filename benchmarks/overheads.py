"""The engine's costs other than speed on one env: `python -m benchmarks.overheads NAME...`."""

import argparse
import contextlib
import functools
import math
import statistics
import tempfile
import time

import gymnasium as gym
import psutil

import vecenv
import vecenv.envpool
from vecenv.tools.bench import measure, summarise
from vecenv.tools.limit import limit
from vecenv.tools.rounds import random_actions, stepping

cartpole = functools.partial(gym.make, "CartPole-v1")


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def megabytes():
    """PSS of this process and all below it."""
    return sum(process.memory_full_info().pss for process in family()) / 2**20


def ratio(ours, theirs, rounds=21, seconds=0.2):
    rates = measure({"ours": ours, "theirs": theirs}, rounds, seconds)
    return summarise(rates)["ours"]["times"]["theirs"]


def start():
    """Time to the first reset, and memory, of 512 CartPoles."""
    classes = {"vecenv": vecenv.AsyncVectorEnv, "Gymnasium": gym.vector.AsyncVectorEnv}
    found = {name: [] for name in classes}
    for name, cls in [*classes.items()] * 2:
        began = time.perf_counter()
        with contextlib.closing(cls([cartpole] * 512)) as envs:
            envs.reset(seed=0)
            found[name].append((time.perf_counter() - began, megabytes()))
    for name, runs in found.items():
        seconds, memory = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {seconds:.2f} s, {memory:.0f} MiB")


def growth():
    """Time a step and memory, from 512 to 5,120 CartPoles."""
    memory = {}
    for count in (512, 5120):
        with stepping(vecenv.AsyncVectorEnv([cartpole] * count)) as run:
            run(0.2)
            memory[count] = megabytes()
    small, large = (
        lambda count=count: stepping(vecenv.AsyncVectorEnv([cartpole] * count)) for count in memory
    )
    print(f"10 times the envs: {10 * ratio(small, large, 11):.1f} times the time a step,", end=" ")
    bare = ratio(lambda: limit(cartpole, 512), lambda: limit(cartpole, 5120), 11)
    print(f"(bare loops: {10 * bare:.1f}),", end=" ")
    print(f"{memory[512]:.0f} -> {memory[5120]:.0f} MiB")


def long_run():
    """Memory over a million steps of 2 CartPoles, and then the CPU that idle workers use."""
    with vecenv.AsyncVectorEnv([cartpole] * 2) as envs:
        envs.reset(seed=0)
        actions = random_actions(envs.single_action_space, 2)
        for step in range(1, 1_000_001):
            envs.step(next(actions))
            if step in (10_000, 500_000, 1_000_000):
                print(f"step {step:,}: {megabytes():.1f} MiB")
        before = sum(sum(process.cpu_times()[:2]) for process in family()[1:])
        time.sleep(5)
        used = sum(sum(process.cpu_times()[:2]) for process in family()[1:]) - before
        print(f"idle for 5 s: {used:.2f} s of CPU")


def recording():
    """Speed with record_dir=, as a share of that without, on 16 HalfCheetahs."""
    with tempfile.TemporaryDirectory() as folder:
        for fast in (False, True):
            on, off = (
                lambda where=where, fast=fast: stepping(
                    vecenv.make_vec("HalfCheetah-v5", 16, fast=fast, record_dir=where)
                )
                for where in (folder, None)
            )
            print(f"fast={fast}: {ratio(on, off, 61, 0.07):.3f}")


def stats():
    """Speed on 64 CartPoles, as a share of that with no sampling and no stall monitor."""

    def without():
        from unittest import mock

        from vecenv.workers import runner

        with mock.patch.object(runner, "_SAMPLE_NS", math.inf):
            envs = vecenv.AsyncVectorEnv([cartpole] * 64, context="fork")
        envs._engine._backend._backend._meter.next_review = math.inf
        return stepping(envs)

    def usual():
        return stepping(vecenv.AsyncVectorEnv([cartpole] * 64, context="fork"))

    print(f"{ratio(usual, without, 31, 0.3):.3f}")


def serial():
    """The parent's own time a step, with 8 batched HalfCheetahs for each of 2 to 64 workers."""
    for workers in (2, 4, 8, 16, 32, 64):
        task, count = "HalfCheetah-v5", 8 * workers
        options = {"num_workers": workers, "context": "fork", "affinity": None}
        with vecenv.make_vec(task, count, **options) as envs:
            plain = serial_cost(envs, envs.step_async, envs.step_wait)
        with vecenv.envpool.make_gymnasium(task, num_envs=count, **options) as envs:
            pool = serial_cost(envs, envs.send, envs.recv)
        print(f"{workers} workers: {plain:.0f} us, and {pool:.0f} us through vecenv.envpool")


def serial_cost(envs, submit, collect):
    envs.reset()
    actions, costs = random_actions(envs.single_action_space, envs.num_envs), []
    for _ in range(60):
        action, began = next(actions), time.thread_time()
        submit(action)
        submitting = time.thread_time() - began
        time.sleep(0.002 + len(envs.workers) * 0.0005)  # They finish: waiting is not counted.
        began = time.thread_time()
        collect()
        costs.append(submitting + time.thread_time() - began)
    return statistics.median(costs) * 1e6


if __name__ == "__main__":
    measurements = {f.__name__: f for f in (start, growth, long_run, recording, stats, serial)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=measurements)
    for name in parser.parse_args().names:
        print(f"# {measurements[name].__doc__}")
        measurements[name]()
