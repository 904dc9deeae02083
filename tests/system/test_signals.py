"""Signals that are held back all arrive in the end."""

import signal
import weakref

import pytest

from vecenv.system.signals import deferred_interrupts


def test_a_held_handler_runs_even_if_an_earlier_one_raises():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with pytest.raises(KeyboardInterrupt), deferred_interrupts():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            assert not heard
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [signal.SIGTERM]


def test_what_the_interrupted_work_dropped_is_finalized_before_a_handler_can_raise():
    """Python would swallow a Ctrl-C that landed in its finalizer."""

    def work():
        local = set()
        signal.raise_signal(signal.SIGINT)
        return weakref.ref(local)

    with pytest.raises(KeyboardInterrupt), deferred_interrupts():
        outlived = work()()
    assert outlived is None
