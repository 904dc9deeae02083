"""The monitor on described runs, which can last long and be as noisy as a test wants."""

import collections
import math
import os
import random

import numpy as np
import pytest

from vecenv.engine.placement import split
from vecenv.monitor import diagnosis, readings, stalls
from vecenv.monitor.diagnosis import name_envs, workers_to_overlap
from vecenv.monitor.readings import Readings, WorkerReading
from vecenv.system import usage
from vecenv.system.cpus import Cpu, Topology
from vecenv.system.usage import Usage


class Run:
    """A synchronous loop on a clock of its own, with the monitor looking on as it would."""

    def __init__(self, monkeypatch, num_envs=4, num_workers=4, quota=math.inf):
        self.now = self.waited = self.next_look = 0.0
        self.steps = self.scans = 0
        self.slices = split(num_envs, num_workers)
        self.pids = list(range(10**7, 10**7 + num_workers))
        self.timings = np.zeros((4, num_envs))
        self.busy, self.cpu, self.queued = (collections.defaultdict(float) for _ in range(3))
        self.running = [None] * num_workers
        topology = Topology((Cpu(0, 0, 0), Cpu(0, 1, 1)), quota)
        monkeypatch.setattr(diagnosis, "read_topology", lambda: topology)
        monkeypatch.setattr(readings, "read_usage", self.read_usage)
        monkeypatch.setattr(stalls, "read_one", lambda pid: self.read_usage([pid])[pid])
        self.monitor = stalls.StallMonitor(self.read)

    def read_usage(self, pids):
        self.scans += len(pids) > 1
        return {pid: Usage(self.cpu[pid], self.queued[pid]) for pid in pids}

    def read(self):
        workers = [
            WorkerReading(pid, envs, 0, self.busy[pid], "idle", None, None)
            if env is None
            else WorkerReading(pid, envs, 0, self.busy[pid], "step", env, (self.steps, env))
            for pid, envs, env in zip(self.pids, self.slices, self.running, strict=True)
        ]
        return Readings(self.now, self.waited, *self.timings.copy(), workers, self.steps)

    def play(self, seconds, step_seconds, cpu=1.0, queued=0.0, caller=0.0, late=0.0):
        """`cpu` and `queued` are shares of each step; workers wait `late` for a CPU before it."""
        end = self.now + seconds
        while self.now < end:
            self.now += caller
            self.steps += self.timings.shape[1]
            start, events = self.now, []
            self.look()
            for k, envs in enumerate(self.slices):
                times = [step_seconds(env) for env in envs]
                events += zip(np.cumsum(times) + late, [k] * len(envs), envs, times, strict=True)
                self.running[k] = envs[0]
                self.queued[self.pids[k]] += late
            for when, k, env, taken in sorted(events):
                while self.now < start + when:
                    self.advance(min(start + when, self.next_look), cpu, queued)
                    self.look()
                self.timings[:2, env] += taken, 1
                self.running[k] = env + 1 if env + 1 in self.slices[k] else None
                if self.running[k] is None:
                    self.busy[self.pids[k]] += when - late
                    self.cpu[self.pids[k]] -= cpu * late
            self.waited += self.now - start

    def advance(self, to, cpu, queued):
        for pid, env in zip(self.pids, self.running, strict=True):
            if env is not None:
                self.cpu[pid] += cpu * (to - self.now)
                self.queued[pid] += queued * (to - self.now)
        self.now = to

    def look(self):
        if self.now >= self.next_look:
            self.next_look = self.now + 0.25
            self.monitor.check()


def texts(caught):
    return [str(record.message) for record in caught]


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({}, {}, "computing more"),
        ({"cpu": 0.2, "queued": 0.8}, {"cpu": 0.2, "queued": 0.8}, "computing more"),
        ({}, {"cpu": 0.05}, "waiting with an idle CPU (5% of a CPU"),
        ({}, {"cpu": 0.05, "queued": 0.95}, "starved by other processes ("),
    ],
    ids=["computing", "computing on a crowded machine", "waiting", "starved"],
)
def test_four_envs_that_slow_together_get_one_warning(monkeypatch, caught, before, after, cause):
    run = Run(monkeypatch)
    run.play(10, lambda env: 1 / 40, **before)
    run.play(2.5, lambda env: 1 / 2, **after)
    assert not caught
    run.play(2, lambda env: 1 / 2, **after)
    assert len(caught) == 1
    run.play(150, lambda env: 1 / 2, **after)
    (text,) = texts(caught)
    assert text.startswith(
        f"env 0, env 1, env 2 and env 3 slowed from 40 to 2 steps a second each. Cause: {cause}"
    )


def test_only_the_slow_env_of_a_slice_is_named(monkeypatch, caught):
    run = Run(monkeypatch, 8, 2)
    run.play(2, lambda env: 1 / 40)
    run.play(10, lambda env: 1 / 2 if env == 6 else 1 / 40)
    (text,) = texts(caught)
    assert text.startswith("env 6 slowed from 40 to 2 steps a second.")


def test_time_lost_before_cheap_steps_begin_is_starvation_and_a_quota_is_named(monkeypatch, caught):
    run = Run(monkeypatch, 2, 2, quota=1.5)
    run.play(2, lambda env: 0.001)
    run.play(20, lambda env: 0.001, late=0.019)
    (text,) = texts(caught)
    assert rates_in(text) == pytest.approx((1000, 50), rel=0.1)
    assert "starved by other processes, or by the quota of 1.5 CPUs" in text


@pytest.mark.parametrize("caller_is_queued", [True, False])
def test_long_waits_are_starvation_only_if_somebody_queues(monkeypatch, caught, caller_is_queued):
    run = Run(monkeypatch, 2, 2)
    run.play(2, lambda env: 0.002)
    run.cpu[os.getpid()] = 1.0
    for _ in range(100):
        run.cpu[os.getpid()] += 0.005
        run.play(0.1, lambda env: 0.002, late=0.018)
        run.queued.update(dict.fromkeys(run.pids, 0.0))
        run.queued[os.getpid()] += 0.09 * caller_is_queued
    assert [record.message.causes for record in caught] == [("starved",)] * caller_is_queued


def rates_in(text):
    words = text.replace(",", "").split()
    return tuple(float(words[words.index("from") + offset]) for offset in (1, 3))


def test_a_slowdown_that_keeps_coming_back_is_reported_ever_more_rarely(monkeypatch, caught):
    run = Run(monkeypatch, 1, 1)
    for _ in range(25):
        run.play(30, lambda env: 0.1)
        run.play(8, lambda env: 1)
    assert 2 <= len(caught) <= 6


def test_a_step_that_is_stuck_for_ten_minutes_gets_one_warning(monkeypatch, caught):
    run = Run(monkeypatch, 2, 1)
    run.play(1, lambda env: 0.01)
    run.play(1, lambda env: 600 if env else 0.01)
    run.play(20, lambda env: 0.01)
    (text,) = texts(caught)
    assert text.startswith("env 1 made no progress for 3.0 s, down from 100 steps a second.")


def test_a_warm_up_neither_warns_nor_hides_a_later_slowdown(monkeypatch, caught):
    run = Run(monkeypatch, 1, 1)
    run.play(1, lambda env: 8)
    run.play(2, lambda env: 1 / 40)
    assert not caught
    run.play(5, lambda env: 1 / 2)
    assert "from 40 to 2" in texts(caught)[0]


def test_a_quick_first_step_does_not_make_the_rest_look_slow(monkeypatch, caught):
    run = Run(monkeypatch, 8, 1)
    run.play(0.001, lambda env: 0.001, caller=0.3)
    run.play(20, lambda env: 0.05, caller=0.3)
    assert not caught


ORDINARY = {
    "scattered": lambda rng: 0.02 * rng.lognormvariate(0, 1),
    "rare long steps": lambda rng: 0.02 * (50 if rng.random() < 0.01 else 1),
    "slow and scattered": lambda rng: rng.uniform(0.2, 1.5),
    "always very slow": lambda rng: rng.uniform(4, 7),
}


@pytest.mark.parametrize("draw", ORDINARY.values(), ids=ORDINARY)
@pytest.mark.parametrize("num_workers", [1, 3])
def test_an_ordinary_noisy_run_raises_none(monkeypatch, caught, draw, num_workers):
    run, rng = Run(monkeypatch, 3, num_workers), random.Random(0)
    for _ in range(8):
        run.play(20, lambda env: draw(rng))
        run.play(1, lambda env: draw(rng), caller=rng.uniform(0, 30))
    assert not caught


def test_twice_as_slow_or_slow_for_two_seconds_raises_none(monkeypatch, caught):
    run = Run(monkeypatch)
    for seconds, step_seconds in [(10, 0.02), (2, 0.4), (10, 0.02), (60, 0.04)]:
        run.play(seconds, lambda env, step_seconds=step_seconds: step_seconds)
    assert not caught


def test_a_pause_of_the_whole_machine_raises_none(monkeypatch, caught):
    run = Run(monkeypatch, 1, 1)
    run.play(5, lambda env: 0.02)

    def paused(env):
        run.next_look = run.now + 600
        return 600

    run.play(1, paused, cpu=0)
    run.play(5, lambda env: 0.02)
    assert not caught


def test_steps_that_cold_caches_slow_beside_a_long_policy_raise_none(monkeypatch, caught):
    run = Run(monkeypatch, 2, 2)
    run.play(2, lambda env: 0.001)
    run.play(60, lambda env: 0.005, caller=0.1)
    assert not caught


def test_a_replacement_worker_starts_with_a_clean_record(monkeypatch, caught):
    run = Run(monkeypatch, 2, 2)
    run.play(5, lambda env: 0.02)
    run.pids[1] += 10
    run.play(5, lambda env: 0.02)
    assert not caught and run.monitor.watches[1].pid == run.pids[1]
    run.play(5, lambda env: 0.4 if env else 0.02, cpu=0)
    assert texts(caught)[0].startswith("env 1 slowed from 50 to 2.5")


@pytest.mark.parametrize(
    ("num_workers", "load", "advice"),
    [
        (2, {"cpu": 0.01}, ["num_workers=32"]),
        (2, {"cpu": 0.26}, ["num_workers=8"]),
        (2, {"cpu": 0.9}, []),
        (2, {"cpu": 0.1, "queued": 0.9}, []),
        (8, {"cpu": 0.26}, []),
        (32, {"cpu": 0.01}, []),
    ],
)
def test_more_workers_are_advised_only_if_they_would_help(
    monkeypatch, caught, num_workers, load, advice
):
    Run(monkeypatch, 32, num_workers).play(20, lambda env: 0.01, **load)
    assert [text.split("Pass ")[1].split()[0] for text in texts(caught)] == advice


def test_a_system_that_does_not_count_queueing_admits_the_doubt(monkeypatch, caught):
    monkeypatch.setattr(usage, "COUNTS_QUEUEING", False)
    run = Run(monkeypatch)
    run.play(2, lambda env: 0.02)
    run.play(5, lambda env: 0.4, cpu=0.05)
    assert "a lack of free CPUs looks the same" in texts(caught)[0]


def test_a_healthy_run_scans_the_process_table_only_at_its_start(monkeypatch):
    run = Run(monkeypatch, 8, 2)
    run.play(60, lambda env: 0.02)
    assert 0 < run.scans <= 3


def test_one_long_pause_does_not_make_computing_envs_seem_to_wait_in_turn(monkeypatch, caught):
    run = Run(monkeypatch, 8, 2)
    run.play(0.5, lambda env: 0.02)
    run.busy.update({pid: run.busy[pid] + 600 for pid in run.pids})
    run.now += 600
    run.play(10, lambda env: 0.02)
    assert not caught


def test_many_envs_are_named_briefly():
    assert name_envs([3]) == "env 3"
    assert name_envs([9, 1, *range(20, 65537)]) == "env 1, env 9 and envs 20-65536"
    assert name_envs(range(0, 100, 2)).endswith("env 14 and 42 more")


def test_the_advised_workers_share_the_envs_evenly():
    assert workers_to_overlap(num_envs=48, cores=4, cpu_share=0.3) == 16
    assert workers_to_overlap(num_envs=48, cores=4, cpu_share=0.0) == 48
