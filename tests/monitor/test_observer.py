"""Watching the workers takes nothing away from the caller."""

import builtins
import signal

import pytest

from tests.support.fronts import probes


def test_a_handlers_timeout_error_is_not_taken_for_a_worker_that_has_gone(front, monkeypatch):
    def give_up(*_):
        raise TimeoutError("out of time")

    def open_as_the_alarm_rings(path, *args, real=open, **kwargs):
        if str(path).endswith("/schedstat") and rings:
            signal.raise_signal(rings.pop())
        return real(path, *args, **kwargs)

    before, rings = signal.signal(signal.SIGUSR1, give_up), []
    try:
        with front(probes()) as envs:
            envs.reset(seed=0)
            monkeypatch.setattr(builtins, "open", open_as_the_alarm_rings)
            rings.append(signal.SIGUSR1)
            with pytest.raises(TimeoutError, match="out of time"):
                envs.stats()
    finally:
        signal.signal(signal.SIGUSR1, before)
