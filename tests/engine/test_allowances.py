"""`max_restarts` stops a crash loop, and not a run that meets an outage or lasts a month."""

import functools
import logging
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vecenv
from tests.support.faults import Probe
from tests.support.fronts import poisoned, probes
from tests.support.outages import Client
from vecenv.shm import restarts
from vecenv.shm.restarts import Allowance

ZEROS = np.zeros(4, np.int64)
FAULTS = [("segfault", vecenv.WorkerCrashed), ("raise", ArithmeticError)]


@pytest.fixture
def front(front):
    return functools.partial(front, on_failure="restart")


@pytest.mark.parametrize("fault", ["kill", "raise"])
@pytest.mark.parametrize("connects_in", ["construction", "step"])
def test_a_simulator_that_is_down_for_half_a_second_costs_a_few_restarts(
    front, fault, connects_in, caplog
):
    count = 24  # More envs in a worker than restarts.
    with front([functools.partial(Client, fault, connects_in)] * count) as envs:
        envs.reset(seed=0)
        Client.cut_off(0.5)
        while Client.is_cut_off():
            envs.step([0] * count)
        for _ in range(3):
            truncated = envs.step([0] * count)[3]
        assert not truncated.any()
        assert len(caplog.records) == sum(worker.restarts for worker in envs.workers)
    assert "restart 6 of 10" not in caplog.text


def test_each_restart_is_logged_when_it_happens(front):
    """The simulator comes back only once the third has been read, in the middle of the step."""

    class Operator(logging.Handler):
        def emit(self, record):
            if "in 0.2 s, as restart 3 of 10" in record.getMessage():
                Client.cut_off(0)

    logger = logging.getLogger("vecenv")
    with front([*probes(3), functools.partial(Client, "raise", "construction")]) as envs:
        envs.reset(seed=0)
        Client.cut_off(1000)
        logger.addHandler(operator := Operator())
        try:
            assert envs.step(ZEROS)[3].tolist() == [False, False, False, True]
        finally:
            logger.removeHandler(operator)


def test_an_alarm_that_comes_while_a_restart_is_logged_reaches_the_caller(front):
    class Alarmed(logging.Formatter):
        def format(self, record):
            signal.raise_signal(signal.SIGUSR1)
            return ""

    def time_out(*_):
        raise TimeoutError("the trainer's own")

    logger, handler = logging.getLogger("vecenv"), logging.StreamHandler()
    handler.setFormatter(Alarmed())
    with front(probes(4)) as envs:
        envs.reset(seed=0)
        before = signal.signal(signal.SIGUSR1, time_out)
        logger.addHandler(handler)
        try:
            with pytest.raises(TimeoutError, match="the trainer's own"):
                envs.step(poisoned("raise", 0, 4))
        finally:
            logger.removeHandler(handler)
            signal.signal(signal.SIGUSR1, before)


def test_restarts_that_nobody_waits_for_are_all_logged_later(monkeypatch, caplog):
    monkeypatch.setattr(restarts, "_LONGEST_PAUSE", 0.0)
    options = {"context": "fork", "on_failure": "restart", "max_restarts": 200}

    def make():
        with Path("attempts").open("a") as attempts:
            attempts.write("x")
            if 1 < attempts.tell() < 150:  # More than the ring of replies holds.
                raise ConnectionError
        return Probe()

    with vecenv.AsyncVectorEnv([make], **options) as envs:
        envs.reset(seed=0)
        envs.step_async(poisoned("raise", 0, 1))
        while Path("attempts").stat().st_size < 150:
            time.sleep(0.01)
        assert envs.step_wait()[3].all()
    assert [f"restart {n} of" in r.message for n, r in enumerate(caplog.records, 1)] == [True] * 149


@pytest.mark.parametrize(("fault", "error"), FAULTS)
def test_a_pause_is_no_timeout(front, fault, error, monkeypatch):
    monkeypatch.setattr(restarts, "_FIRST_PAUSE", 2.0)
    options = {"autoreset_mode": "SameStep", "step_timeout": 1.5, "start_timeout": 1.5}
    with front(probes(), max_restarts=2, **options) as envs:
        envs.reset(seed=0)
        for _ in range(2):
            envs.step(poisoned(fault))
        with pytest.raises(error, match="max_restarts=2"):
            envs.step(poisoned(fault))


@pytest.mark.parametrize(("fault", "error"), FAULTS)
def test_a_crash_a_day_never_ends_a_run_and_a_crash_loop_does(front, fault, error, monkeypatch):
    day = Path("day").absolute()
    day.write_text("0")
    monkeypatch.setattr(restarts, "monotonic", lambda: 86400 * int(day.read_text()))
    with front(probes(), max_restarts=2, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        for number in range(1, 6):
            for _ in range(110):
                envs.step(ZEROS)
            day.write_text(str(number))
            assert envs.step(poisoned(fault))[3][3]
        assert envs.workers[1].restarts == 5
        with pytest.raises(error, match="max_restarts=2"):
            for number in range(6, 9):  # Time alone earns nothing.
                day.write_text(str(number))
                envs.step(poisoned(fault))


@given(st.integers(0, 40), st.floats(0, 1e6))
def test_failures_with_no_step_between_them_get_the_limit_and_growing_pauses(limit, seconds):
    ticks = (seconds * k for k in range(limit + 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(restarts, "monotonic", lambda: next(ticks))
        allowance = Allowance(limit)
        *granted, refused = (allowance.spend(0) for _ in range(limit + 1))
    assert refused is None
    assert [restart.spent for restart in granted] == list(range(1, limit + 1))
    expected = [0.0, *(min(0.1 * 2**k, 30.0) for k in range(limit))][:limit]
    assert [restart.pause for restart in granted] == pytest.approx(expected)


def test_a_failure_after_a_recovery_gets_no_pause():
    allowance = Allowance(10)
    assert [allowance.spend(steps).pause for steps in (0, 1, 1, 50, 1)] == [0, 0.1, 0.2, 0, 0.1]
