"""Signals that are held back all arrive in the end."""

import signal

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
