"""Random faults cause no hang and no wrong or lost transition. The leak check follows each run."""

import itertools
import json
import os

import pytest

from tests.engine.chaos.faults import SHARES
from tests.support.fronts import output_of

MODES = ("NextStep", "SameStep", "Disabled")


def survive(front, mode, context, faults, seed, *kinds):
    if front == "sb3":
        pytest.importorskip("stable_baselines3")
    arguments = map(str, (front, mode, context, faults, seed, *kinds))
    counts = json.loads(output_of("-m", "tests.engine.chaos", *arguments))
    print(json.dumps(counts))
    assert sum(counts.get(kind, 0) for kind in SHARES) == faults
    assert counts["transitions"] >= 100
    assert counts["episodes ended"] > 0
    return counts


@pytest.mark.parametrize(
    ("front", "mode", "context", "faults", "seed"),
    [
        ("vector", "NextStep", "spawn", 6, 1),
        ("pool", "SameStep", "default", 15, 2),
        ("ordered", "Disabled", "default", 10, 3),
        ("batched", "SameStep", "default", 10, 4),
        ("hosted", "NextStep", "default", 10, 5),
        ("envpool", "NextStep", "default", 10, 6),
    ],
)
def test_a_few_random_faults(front, mode, context, faults, seed):
    assert survive(front, mode, context, faults, seed)["restarts"] > 0


@pytest.mark.parametrize(("front", "seed"), [("vector", 2), ("pool", 0)])
def test_a_storm_of_exceptions_from_signal_handlers(front, seed):
    counts = survive(front, "NextStep", "default", 100, seed, "interrupt", "alarm")
    assert counts["exceptions from handlers"] > 50


ROUNDS = int(os.environ.get("VECENV_CHAOS_ROUNDS", 1))
SETUPS = [
    *itertools.product(("vector", "pool", "ordered", "batched"), MODES, ["default"]),
    *itertools.product(("batched-pool", "hosted"), MODES[:2], ["default"]),
    *[("sb3", "SameStep", "default"), ("envpool", "NextStep", "default")] * 2,
    *itertools.product(("vector", "pool"), MODES[:2], ["spawn"]),
]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(ROUNDS * len(SETUPS)))
def test_two_thousand_random_faults_a_round(part):
    front, mode, context = SETUPS[part % len(SETUPS)]
    counts = survive(front, mode, context, 97 if context == "default" else 15, seed=100 + part)
    assert counts["restarts"] > 0
