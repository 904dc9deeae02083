"""The planning example."""

from tests.examples.scripts import load


def test_planning_beats_random_actions_on_half_cheetah():
    planned, random = load("mpc").main(["--plans", "16", "--horizon", "6", "--steps", "50"])
    assert random < 0 and planned > 30
