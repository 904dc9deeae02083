"""The side channel carries anything, and an ordinary step does without it."""

import os
import sys
from functools import partial
from unittest import mock

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vecenv
from tests.support.lockstep import NEXT_STEP, SAME_STEP, quick, record
from vecenv.shm.mailbox import Mailbox


class Spy:
    """Notes each call that this process makes to pickle, or to read or write a file or pipe."""

    def __init__(self):
        self.calls = []

    def __call__(self, frame, event, function):
        name = getattr(function, "__name__", "") if event == "c_call" else ""
        if name in ("dump", "dumps", "load", "loads", "read", "write", "send", "recv"):
            self.calls.append(name)

    def start(self):
        sys.setprofile(self)

    def stop(self):
        sys.setprofile(None)
        return self.calls


class Watched(gym.Wrapper):
    """Once armed, spies on its worker from the next step to the twentieth."""

    def __init__(self, env_id, extra):
        super().__init__(gym.make(env_id, max_episode_steps=7))
        self.extra, self.spy, self.left, self.seen = extra, Spy(), -1, None

    def step(self, action):
        if self.left == 20:
            self.spy.start()
        elif self.left == 0:
            self.seen = self.spy.stop()
        self.left -= 1
        *result, info = self.env.step(action)
        return *result, {**info, **self.extra}


# The monitor reads this from /proc a few times a second, however many steps there are.
@mock.patch("vecenv.monitor.openmp.queued_seconds", lambda: 0.0)
def calls_in_ordinary_steps(env_id, mode, extra):
    """Those of the parent, and those of each worker."""
    env_fns = [partial(Watched, env_id, extra)] * 2
    with vecenv.AsyncVectorEnv(env_fns, autoreset_mode=mode, **quick(2)) as envs:
        record(envs, 30)  # Each new set of info keys is described to the parent once.
        envs.set_attr("left", 20)
        spy = Spy()
        spy.start()
        try:
            for _ in range(60):
                envs.step(envs.action_space.sample())
        finally:
            calls = spy.stop()
        return calls, *envs.get_attr("seen")


@pytest.mark.parametrize(
    ("env_id", "mode"),
    [("CartPole-v1", NEXT_STEP), ("Blackjack-v1", NEXT_STEP), ("Hopper-v5", SAME_STEP)],
)
def test_an_ordinary_step_has_no_pickle_and_no_pipe(env_id, mode):
    assert calls_in_ordinary_steps(env_id, mode, {"lives": 3, "nested": {"x": 0.5}}) == ([], [], [])


def test_an_object_in_the_info_takes_the_side_channel():
    parent, *workers = calls_in_ordinary_steps("CartPole-v1", NEXT_STEP, {"name": "text"})
    assert "loads" in parent and all("write" in calls for calls in workers)


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 3)), max_size=60))
def test_a_message_is_intact_until_it_is_read(script):
    with open("box", "w+b", 0) as file:
        mailbox, unread = Mailbox(file), []
        for number, (size, reads) in enumerate(script):
            message = bytes([number]) * size
            unread.append((message, mailbox.put(message, number, number - len(unread))))
            assert all(mailbox.get(*place) == sent for sent, place in unread)
            del unread[: reads * (number % 2)]


def test_space_is_reused_though_the_reader_is_always_behind():
    with open("box", "w+b", 0) as file:
        mailbox = Mailbox(file)
        for number in range(5000):
            mailbox.put(b"x" * (500 + number * 37 % 500), number, max(0, number - 50))
    assert os.path.getsize("box") < 4 * 50 * 1000
