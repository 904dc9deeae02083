"""torch's threads: a worker has one, and the caller's don't spin while workers need the cores."""

import os
import subprocess
import sys

import pytest

import vecenv
from tests.support.envs import Echo

SCRIPT = """
import threading, time
import gymnasium, torch, vecenv

def parked():
    return sum(thread.name == "vecenv" for thread in threading.enumerate())

def spin_seconds(step=lambda: None):
    "The CPU time that other threads use in 20 pauses, each just after a parallel region."
    total = 0.0
    for _ in range(20):
        step()
        numbers.add_(1)
        before = time.process_time() - time.thread_time()
        time.sleep(0.02)
        total += time.process_time() - time.thread_time() - before
    return total

def repeat_until(condition, action):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        action()

torch.set_num_threads(2)
numbers = torch.zeros(1 << 18)
spinning = spin_seconds()
slow = lambda env: gymnasium.wrappers.TransformReward(env, lambda r: time.sleep(0.002) or r)
with vecenv.make_vec("CartPole-v1", 2, wrappers=[slow], num_workers=2) as envs:
    envs.reset()
    step = lambda: (numbers.add_(1), envs.step([0, 0]))
    for _ in range(2):
        repeat_until(parked, step)
        assert spin_seconds(step) < spinning / 3
        repeat_until(lambda: not parked(), lambda: time.sleep(0.01))
        assert spin_seconds() > spinning / 3
    repeat_until(parked, step)
assert parked() == 0 and torch.get_num_threads() == 2
"""

CHOICES = """
import ctypes, itertools, os, threading, time
import numpy, torch
from vecenv.monitor import openmp
from vecenv.shm.waiting import Waiter

torch.set_num_threads(2)
numbers, waiter = torch.from_numpy(numpy.zeros(1 << 17)), Waiter(spin=True)
openmp._VERDICT_SECONDS, openmp.queued_seconds = 0.05, lambda: 0.0
threads = openmp.OpenMPThreads(2, waiter, paused=lambda: False)

def way(policy):
    "What is chosen after a few short steps."
    threads.review(1e-4, 0.0)
    deadline = time.monotonic() + openmp.PROBE_SECONDS
    while time.monotonic() < deadline:
        policy()
        waiter.yield_cpu()
    threads.end_probe()
    if any(thread.name == "vecenv" for thread in threading.enumerate()):
        return "parking"
    return "none" if waiter.yield_cpu is os.sched_yield else "yielding"

def expect(wanted, policy=lambda: numbers.add_(1)):
    deadline = time.monotonic() + 30
    while way(policy) != wanted:
        assert time.monotonic() < deadline, wanted

openmp.queued_seconds = lambda: 0.004  # One lost time slice is no crowd.
threads.review(1e-4, 0.0)
assert not threads._wish.to_park

# A native thread of another library spins, and torch has yet to start any of its own.
libc, lock, other = ctypes.CDLL(None), ctypes.c_int(), ctypes.c_ulong()
libc.pthread_spin_init(ctypes.byref(lock), 0)
libc.pthread_spin_lock(ctypes.byref(lock))
libc.pthread_create(ctypes.byref(other), None, libc.pthread_spin_lock, ctypes.byref(lock))
tasks = os.listdir("/proc/self/task")
assert {way(lambda: None) for _ in range(15)} == {"none"}
while os.listdir("/proc/self/task") != tasks:
    assert time.thread_time() < 30
libc.pthread_spin_unlock(ctypes.byref(lock))
libc.pthread_join(other, None)

expect("yielding")
tasks = os.listdir("/proc/self/task")
waiter.yield_cpu()
assert os.listdir("/proc/self/task") == tasks
expect("none", policy=lambda: None)
openmp.queued_seconds = itertools.count().__next__  # As on a crowded machine.
expect("parking")
openmp.queued_seconds = lambda: 0.0
expect("yielding")
threads.end()

assert not openmp.is_a_fork()
if not os.fork():
    os._exit(openmp.is_a_fork())
assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
"""


@pytest.mark.alone
def test_torchs_idle_threads_sleep_while_envs_step_and_spin_in_a_pause():
    run_on_two_cpus(SCRIPT)


@pytest.mark.alone
def test_threads_yield_only_while_the_policy_uses_them_and_are_parked_in_a_crowd():
    run_on_two_cpus(CHOICES)


def run_on_two_cpus(script):
    pytest.importorskip("torch")
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("On one CPU, OpenMP doesn't spin.")
    code = f"import os; os.sched_setaffinity(0, {cpus})\n{script}"
    unset = ("OMP_", "GOMP_", "MKL_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    run = subprocess.run(
        [sys.executable, "-Wignore::DeprecationWarning", "-c", code],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stderr) == (0, "")


def test_torch_gets_one_thread_in_a_worker_and_keeps_its_own_in_the_parent():
    torch = pytest.importorskip("torch")

    class Neural(Echo):
        def threads(self):
            return torch.get_num_threads()

    original = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with vecenv.AsyncVectorEnv([Neural]) as envs:
            assert (*envs.call("threads"), torch.get_num_threads()) == (1, 3)
    finally:
        torch.set_num_threads(original)
