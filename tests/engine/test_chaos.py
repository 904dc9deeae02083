"""Random faults cause no hang and no wrong transition. The leak check follows each run."""

import itertools
import json

import pytest

from tests.engine.chaos import KINDS
from tests.support.fronts import output_of

MODES = ("NextStep", "SameStep", "Disabled")


def survive(front, mode, context, faults, seed):
    arguments = map(str, (front, mode, context, faults, seed))
    counts = json.loads(output_of("-m", "tests.engine.chaos", *arguments))
    print(json.dumps(counts))
    assert sum(counts.get(kind, 0) for kind in set(KINDS)) == faults
    assert counts["restarts"] > 0
    assert counts["episodes lost"] > 0
    assert counts["transitions"] >= 100


@pytest.mark.parametrize(
    ("front", "mode", "context", "seed"),
    [
        ("vector", "NextStep", "spawn", 1),
        ("pool", "SameStep", "fork", 2),
        ("ordered", "Disabled", "fork", 3),
    ],
)
def test_a_few_random_faults(front, mode, context, seed):
    survive(front, mode, context, 10, seed)


@pytest.mark.parametrize(("front", "seed"), [("vector", 2), ("pool", 0)])
def test_a_storm_of_interrupts(front, seed):
    arguments = (front, "NextStep", "fork", "100", str(seed), "interrupt")
    counts = json.loads(output_of("-m", "tests.engine.chaos", *arguments))
    assert counts["interrupts raised"] > 50
    assert counts["transitions"] > 300


PARTS = [
    *((front, mode, "fork", 140) for front, mode in itertools.product(("vector", "pool"), MODES)),
    *(("ordered", mode, "fork", 20) for mode in MODES),
    *((front, mode, "spawn", 25) for front in ("vector", "pool") for mode in MODES[:2]),
]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(len(PARTS)))
def test_a_thousand_random_faults(part):
    assert sum(faults for *_, faults in PARTS) == 1000
    survive(*PARTS[part], seed=100 + part)
