"""`tune`: its grid and its verdicts. How good its picks are is a matter for the benchmark."""

import contextlib
import io
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from rich.console import Console

import vecenv
from tests.support.envs import Echo
from tests.support.timed import Paced
from vecenv.cli import main
from vecenv.system.cpus import Cpu, Topology
from vecenv.tools import rounds
from vecenv.tools.tuning import Config, Trial, Tuning, trials
from vecenv.tools.tuning.trials import running

DEFAULT, POOL, CROWD = Config(8, 2), Config(8, 2, batch_size=4), Config(8, 8)


def tuning(*results):
    return Tuning([Trial(config, rates, True) for config, rates in results], DEFAULT)


def test_a_steady_lead_wins_even_when_the_machine_drifts():
    result = tuning((POOL, [120, 61, 240, 119]), (DEFAULT, [100, 50, 200, 100]))
    assert result.winner == result.pick == POOL
    assert result.code == "envs = vecenv.Pool([env_fn] * 8, batch_size=4, num_workers=2)"
    assert "envs = vecenv.AsyncVectorEnv([env_fn] * 8, num_workers=2)" in str(result)


@pytest.mark.parametrize(
    ("ahead", "behind"),
    [([130, 90, 125, 95], [100, 115, 90, 105]), ([101] * 9, [100] * 9), ([200], [100])],
    ids=["scattered", "negligible", "one round"],
)
def test_no_winner_is_called_within_the_noise(ahead, behind):
    result = tuning((POOL, ahead), (CROWD, behind))
    assert result.winner is None
    assert "No winner: rows 1, 2 are within the noise" in str(result)


def test_the_default_is_picked_when_nothing_is_better():
    assert tuning((POOL, [101] * 9), (DEFAULT, [100] * 9)).pick == DEFAULT


class Simulation:
    """Stands in for the clock, 16 cores and the envs, to show what is tried."""

    def __init__(self, monkeypatch, speed, start_seconds=0.01):
        self.speed, self.start_seconds = speed, start_seconds
        self.now, self.open, self.most_open = 0.0, 0, 0
        self.random = random.Random(0)
        cpus = tuple(Cpu(0, cpu, cpu) for cpu in range(16))
        monkeypatch.setattr(trials, "read_topology", lambda: Topology(cpus))
        monkeypatch.setattr(trials, "monotonic", lambda: self.now)
        monkeypatch.setattr(trials, "running", self.running)

    @contextlib.contextmanager
    def running(self, env_fn, config, *_):
        def run(seconds):
            self.now += seconds
            return self.speed(config) * self.random.uniform(0.9, 1.1)

        self.now += self.start_seconds * config.num_workers
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        yield run
        self.open -= 1


@pytest.mark.parametrize(
    ("speed", "best"),
    [
        (lambda c: max(c.num_workers, 1), {"num_workers": 128}),
        (lambda c: 1 / (1 + c.num_workers), {"num_workers": 0}),
        (lambda c: 1 / (2 + abs(c.num_workers - 8) ** 0.5), {"num_workers": 8}),
        (lambda c: min(c.num_workers, 16) * (2 if c.batch_size else 1) + 1, {"batch_size": 64}),
        (lambda c: 3 - bool(c.affinity) if c.num_workers == 16 else 1, {"affinity": None}),
    ],
    ids=["a process each", "no workers", "fewer workers", "a pool", "unpinned"],
)
def test_the_grid_holds_each_kind_of_optimum_within_its_budget(monkeypatch, speed, best):
    simulation = Simulation(monkeypatch, speed)
    result = vecenv.tune(Paced, 128)
    assert speed(result.pick) == speed(result.default._replace(**best))
    assert {trial.config.num_envs for trial in result.trials} == {128}
    assert 20 < simulation.now <= 30
    assert simulation.open == 0 and simulation.most_open <= 5


def test_the_count_of_envs_is_varied_unless_it_is_fixed(monkeypatch):
    Simulation(monkeypatch, lambda config: config.num_envs)
    assert vecenv.tune(Paced).pick.num_envs == 32 * 16


def test_equal_configs_get_no_winner(monkeypatch):
    Simulation(monkeypatch, lambda config: 100)
    assert vecenv.tune(Paced, 64).winner is None


def test_a_config_that_would_take_too_long_to_start_is_not_tried(monkeypatch):
    simulation = Simulation(monkeypatch, lambda config: config.num_workers + 1, start_seconds=0.2)
    assert vecenv.tune(Paced, 1024).pick.num_workers in (16, 64)
    assert simulation.now <= 30


def test_a_config_that_fails_is_listed_and_the_others_are_tried(monkeypatch):
    Simulation(monkeypatch, lambda config: 1 / config.num_workers)
    result = vecenv.tune(Paced, 32)
    assert list(result.failures) == [Config(32, 0)]
    assert "Could not run {'num_workers': 0}: ZeroDivisionError" in str(result)
    assert result.pick.num_workers == 8


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    Simulation(monkeypatch, lambda config: 100)
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, force_interactive=True, width=100)
    monkeypatch.setattr(rounds, "Console", lambda **_: terminal)
    vecenv.tune(Paced, 32)
    assert "Trying 32 envs, 16 workers" in screen.getvalue() and "%" in screen.getvalue()


def test_a_waiting_env_gets_a_process_each_and_the_line_of_code_runs(monkeypatch):
    # However slowly processes start here, every config is tried.
    monkeypatch.setattr(trials, "_TRIALS_SHARE", 1000.0)
    env_fn = partial(Paced, sleep=0.03)
    result = vecenv.tune(env_fn, 2, seconds=4)
    assert result.pick.num_workers == 2
    assert result.trials[-1].config.num_workers < 2
    assert 0 < result.trials[-1].steps_per_second < 1 / 0.03
    names = {"vecenv": vecenv, "env_fn": env_fn}
    exec(result.code, names)
    with names["envs"] as envs:
        assert (envs.num_envs, len(envs.workers)) == (2, 2)


@pytest.mark.parametrize("config", [Config(3, 0), Config(5, 1, batch_size=2)])
def test_the_policy_gets_each_envs_observation_and_that_env_gets_its_action(config):
    seen = []

    def policy(observations):
        seen.extend(observations.tolist())
        return 10 * observations[:, 2]

    with running(Echo, config, policy) as run:
        assert min(run(0.01) for _ in range(3)) > 0
    stepped = [(steps, action) for _, _, steps, action in seen if steps]
    assert stepped and all(action == 10 * (steps - 1) for steps, action in stepped)


@pytest.mark.parametrize("config", [Config(4, 0), Config(4, 1, batch_size=2)])
def test_a_stated_policy_time_is_spent_on_every_batch(config):
    with running(Paced, config, policy_seconds=0.02) as run:
        assert 0 < run(0.05) <= (config.batch_size or 4) / 0.02


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_fn": "CartPole-v1"}, TypeError, "env_fn must be a function"),
        ({"num_envs": 0}, ValueError, "num_envs must be an integer from 1 to"),
        ({"seconds": float("inf")}, ValueError, "seconds must be a positive number"),
        ({"policy": 0.1}, TypeError, "policy must be a function"),
        ({"policy_seconds": -1}, ValueError, "policy_seconds must be a positive number"),
        ({"policy": len, "policy_seconds": 1}, ValueError, "only one of the two"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        vecenv.tune(**{"env_fn": Paced, **arguments})


def push_left(observations):
    push_left.sizes.add(len(observations))
    return np.zeros(len(observations), int)


def test_the_command_uses_the_policy_and_prints_a_table_and_code_that_runs(capsys):
    push_left.sizes = set()
    options = ["--num-envs", "1", "--seconds", "1", "--policy", f"{__name__}:push_left"]
    assert main(["tune", "CartPole-v1", "max_episode_steps=5", *options]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert push_left.sizes == {1}
    assert lines[0].split()[:5] == ["envs", "workers", "affinity", "batch", "steps/s"]
    names = {"vecenv": vecenv, "gym": gym}
    exec(lines[-1].strip(), names)
    with names["envs"] as envs:
        assert envs.get_attr("spec")[0].max_episode_steps == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--policy", "act"], "MODULE:FUNCTION"),
        (["--policy", f"{__name__}:act"], "cannot find"),
        (["colour=red", "--num-envs", "1"], "unexpected keyword argument 'colour'"),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_line(capsys, words, message):
    assert main(["tune", "CartPole-v1", *words]) == 2
    errors = capsys.readouterr().err
    assert errors.count("\n") == 1 and message in errors
