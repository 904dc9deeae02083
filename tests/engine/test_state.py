"""Whatever breaks into a step, or comes between two, no result is stale and no end is lost."""

import contextlib
import enum
import itertools
import multiprocessing
import signal
import sys
import types
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

import vecenv
import vecenv.envpool
from tests.support.envs import Echo, Word, echoes
from tests.support.faults import FAULTS
from tests.support.leaks import eventually
from tests.support.lockstep import MODES, NEXT_STEP, SAME_STEP, quick

PACKAGE = str(Path(vecenv.__file__).parent)
ALL = np.arange(4)


class Alarm(Exception):
    pass


@contextlib.contextmanager
def raising_at_line(count):
    """Raise before the package's `count`th line, as a signal might. Yields whether it did."""
    lines, raised = itertools.count(), []

    def trace(frame, event, _):
        # Real handlers are held back while the workers' health is checked, and Python drops
        # what they raise in the finalizer of an earlier test's envs.
        if event == "call" and (
            not frame.f_code.co_filename.startswith(PACKAGE)
            or any(each.f_code.co_name in ("check_workers", "__del__") for each in frames(frame))
        ):
            return None
        if event == "line" and next(lines) == count:
            raised.append(True)
            raise Alarm
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(Alarm):
            yield raised
    finally:
        sys.settrace(None)


def frames(frame):
    while frame:
        yield frame
        frame = frame.f_back


def test_an_exception_at_any_line_of_a_step_leaves_it_whole_or_unsent():
    waited = 0
    with vecenv.AsyncVectorEnv(echoes(4), **quick(2)) as envs:
        envs.reset()
        for line in itertools.count():
            with raising_at_line(line) as raised:
                envs.step(ALL + line)
            if not raised:
                break
            with contextlib.suppress(NoAsyncCallError):
                assert envs.step_wait(30)[1].tolist() == (ALL + line).tolist()
                waited += 1
            observations = envs.step(ALL)[0]
            assert len(set(observations[:, 2])) == 1
            assert observations[:, 3].tolist() == ALL.tolist()
    assert waited > 20


@pytest.mark.parametrize("batch_size", [4, 2])
def test_an_exception_at_any_line_of_a_pools_step_loses_no_env(batch_size):
    with vecenv.Pool(echoes(4), batch_size, **quick(2)) as pool:
        pool.async_reset()
        ids = np.concatenate([pool.recv()[4]["env_id"] for _ in range(4 // batch_size)])
        for line in itertools.count():
            ids = np.roll(ids, 1)
            chosen = ids[:batch_size]
            with raising_at_line(line) as raised:
                pool.step(chosen + line, chosen)
            if not raised:
                break
            with contextlib.suppress(vecenv.SlotOwnershipError):  # Nothing is in flight.
                _, rewards, _, _, info = pool.recv(30)
                assert rewards.tolist() == (info["env_id"] + line).tolist()
            _, rewards, _, _, info = pool.step(chosen, chosen)
            assert rewards.tolist() == info["env_id"].tolist()
    assert line > 50


def test_an_exception_at_any_line_of_envpools_send_leaves_a_step_to_receive_or_none():
    with vecenv.envpool.make_gymnasium("Pendulum-v1", num_envs=4, **quick(2)) as envs:
        envs.reset()
        for line in itertools.count():
            with raising_at_line(line) as raised:
                envs.send(np.zeros((4, 1)))
            with contextlib.suppress(vecenv.SlotOwnershipError):
                assert len(set(envs.recv(30)[4]["elapsed_step"])) == 1
            if not raised:
                break
            envs.step(np.zeros((4, 1)))
    assert line > 30


def test_after_a_signal_handlers_exception_a_step_is_refused_and_a_reset_works(tmp_path):
    def ring(*_):
        raise Alarm

    previous = signal.signal(signal.SIGVTALRM, ring)
    with vecenv.AsyncVectorEnv(echoes(4), **quick(2)) as envs:
        envs.reset()
        envs.set_attr("gate", str(tmp_path / "open"), 3)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            with pytest.raises(Alarm):
                envs.step(ALL)
        finally:
            signal.signal(signal.SIGVTALRM, previous)
        with pytest.raises(AlreadyPendingCallError, match="or reset"):
            envs.step(ALL)
        (tmp_path / "open").touch()
        assert envs.reset()[0][:, 1:3].tolist() == [[1, 0]] * 4


@pytest.mark.parametrize("batch_size", [None, 2])
def test_polling_with_no_timeout_gets_the_step_once_it_is_done(batch_size):
    def poll():
        with contextlib.suppress(multiprocessing.TimeoutError):
            batches.append(pool.recv(timeout=0))
        return len(batches) == wanted

    with vecenv.Pool(echoes(4), batch_size, **quick(2)) as pool:
        for start in (pool.async_reset, partial(pool.send, ALL + 1, ALL)):
            batches, wanted = [], 4 // pool.batch_size
            start()
            assert eventually(poll, 30)
    assert sorted(np.concatenate([batch[1] for batch in batches])) == [1, 2, 3, 4]


def mask(*envs):
    return {"reset_mask": np.isin(ALL, envs)}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lost_by", ["an exception", "a timeout"])
def test_an_env_whose_end_was_never_returned_must_be_reset_too(mode, lost_by, tmp_path):
    with vecenv.AsyncVectorEnv(echoes(4), autoreset_mode=mode, **quick(2)) as envs:
        envs.reset()
        envs.set_attr("length", 1, 1)
        if lost_by == "an exception":
            with pytest.raises(ArithmeticError):
                envs.step([-1, 1, 1, 1])
        else:
            envs.set_attr("gate", str(tmp_path / "open"), 0)
            envs.step_async([1, 1, 1, 1])
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(0.01)
            (tmp_path / "open").touch()
        assert envs.reset(options=mask(0))[1].keys() == {"index", "_index"}
        with pytest.raises(ResetNeeded, match="env 1 ended its episode"):
            envs.step(ALL)
        envs.reset(options=mask(1))
        observations, _, terminated, truncated, _ = envs.step(ALL)
        assert observations[2:, 2].tolist() == [2, 2]
        assert (terminated | truncated).tolist() == [False, True, False, False]
        envs.reset(options=mask(0))  # That end was returned, so it is no obstacle.
        envs.step(ALL)


class Finishing(gym.Wrapper):
    """Action 100 ends the episode, and action 200 is a segfault. `fault` strikes the next reset."""

    def __init__(self, index):
        super().__init__(Echo(index))
        self.fault = None

    def reset(self, **arguments):
        if self.fault and self.fault.exists():  # A file, since a rebuilt env is armed again.
            self.fault.unlink()
            FAULTS[self.fault.name]()
        return self.env.reset(**arguments)

    def step(self, action):
        if action == 200:
            FAULTS["segfault"]()
        observation, reward, _, _, info = self.env.step(action)
        note = {"note": "won"} if action == 100 else {}  # It takes the side channel.
        return observation, reward, action == 100, False, info | note

    def arm(self, fault):
        self.fault = fault


FINISHING = [partial(Finishing, index) for index in range(4)]


@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_a_fault_in_a_same_step_autoreset_leaves_the_real_end(front, fault, tmp_path):
    with front(FINISHING, autoreset_mode=SAME_STEP, on_failure="restart") as envs:
        envs.reset()
        (tmp_path / fault).touch()
        envs.call_at(2, "arm", tmp_path / fault)
        observations, rewards, terminated, truncated, info = envs.step([1, 1, 100, 1])
        assert (rewards[2], terminated[2], truncated[2]) == (100, True, False)
        assert info["final_obs"][2].tolist() == [2, 0, 1, 100]
        assert info["final_info"]["note"][2] == "won"
        assert info["restarted"][2] and observations[2, [0, 2, 3]].tolist() == [2, 0, -1]
        assert not np.logical_or(*envs.step(ALL)[2:4]).any()


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_a_neighbours_crash_neither_changes_nor_repeats_an_end(front, mode):
    with front(FINISHING, autoreset_mode=mode, on_failure="restart") as envs:
        envs.reset()
        observations, rewards, terminated, truncated, info = envs.step([1, 1, 100, 200])
        assert rewards.tolist() == [1, 1, 100, 0]
        assert (terminated[2:].tolist(), truncated[2:].tolist()) == ([True, False], [False, True])
        last, ending = (
            (info["final_obs"], info["final_info"]) if mode is SAME_STEP else (observations, info)
        )
        assert (last[2].tolist(), ending["note"][2]) == ([2, 0, 1, 100], "won")
        _, _, terminated, truncated, _ = envs.step(ALL)
        assert not (terminated.any() or truncated.any())


def test_a_hosted_restart_does_not_end_an_episode_that_had_ended():
    def make(num_envs):
        return gym.vector.SyncVectorEnv(FINISHING[:num_envs])

    with vecenv.make_vec(make, 3, "vector_entry_point", on_failure="restart", **quick(1)) as envs:
        envs.reset()
        steps = [envs.step(np.array(each)) for each in ([100, 1, 1], [1, 200, 1], [5] * 3, [6] * 3)]
    assert [(step[2] | step[3]).tolist() for step in steps] == [
        [True, False, False], [False, True, True], [False] * 3, [False] * 3,
    ]  # fmt: skip
    assert steps[1][0][0].tolist() == [0, 0, 0, -1] and steps[1][4]["restarted"].all()
    assert [step[1].tolist() for step in steps[1:]] == [[0, 0, 0], [5, 0, 0], [6, 6, 6]]


def only_in_this_process(kind):
    """An object whose class is in a module that the caller cannot import."""
    module = sys.modules.setdefault("made_by_the_env", types.ModuleType("made_by_the_env"))
    if kind == "enum":
        module.Mood = enum.IntEnum("Mood", "GLAD", module=module.__name__)
        return module.Mood.GLAD
    module.Thing = type("Thing", (), {"__module__": module.__name__})
    return module.Thing()


class Secretive(gym.Env):
    observation_space, action_space = Word(), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return {"word": "a"}, {}

    def step(self, action):
        word = only_in_this_process("object") if action == 3 else "b"
        info = {1: "object", 2: "enum"}.get(int(action))
        return {"word": word}, 1.0, False, False, {"x": only_in_this_process(info)} if info else {}

    def secret(self):
        return only_in_this_process("object")


def test_what_the_caller_cannot_unpickle_is_one_error_that_names_the_env(front):
    with front([Secretive] * 4) as envs:
        for action in (1, 2, 3):
            envs.reset()
            with pytest.raises(vecenv.VecEnvError, match=r"(?s)unpickled.*made_by_the.*env 2"):
                envs.step([0, 0, action, 0])
        with pytest.raises(vecenv.VecEnvError, match="env 1 in call"):
            envs.call_at(1, "secret")
        envs.reset()
        assert envs.step([0] * 4)[1].tolist() == [1] * 4


def test_many_envs_with_one_error_say_it_once_with_their_count():
    with vecenv.AsyncVectorEnv(echoes(256), **quick(2)) as envs:
        envs.reset()
        with pytest.raises(ArithmeticError, match="255 envs from env 1 on raised the same") as e:
            envs.step([-1] * 256)
    assert str(e.value.__cause__).count("Traceback") == 1
