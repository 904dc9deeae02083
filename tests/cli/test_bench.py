import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space

from vecenv.cli import main
from vecenv.tools.agent import torch_policy
from vecenv.tools.bench import measure, summarise

SHORT = ["--num-envs", "4", "--rounds", "2", "--seconds", "0.02"]
COUNTING = """
import gymnasium as gym, pathlib
def make(limit):
    pathlib.Path(f"built with {limit!r}").touch()
    return gym.make("CartPole-v1", max_episode_steps=limit)
"""


def test_json_holds_every_contenders_rounds():
    # In a process of its own, because Gymnasium's Async keeps a shared heap open until exit.
    options = [*SHORT, "--peers=limit,sync,async", "--batch-size=2", "--json"]
    printed = subprocess.check_output([sys.executable, "-m", "vecenv", "bench", *options])
    results = json.loads(printed)["results"]
    ours = ["vecenv", "vecenv Pool", "vecenv batched"]
    assert list(results) == [*ours, "Gymnasium Async", "Gymnasium Sync", "limit"]
    assert all(
        len(result["rounds"]) == 2 and min(result["rounds"]) > 0 for result in results.values()
    )


def test_a_factory_gets_its_keywords_and_the_table_its_ratios(tmp_path, capsys, monkeypatch):
    (tmp_path / "own_envs.py").write_text(COUNTING)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["bench", "own_envs:make", *SHORT, "limit=7", "--peers=sync", "--json=out"]) == 0
    assert (tmp_path / "built with 7").exists()
    assert "x Gymnasium Sync" in capsys.readouterr().out
    assert json.loads((tmp_path / "out").read_text())["keywords"] == {"limit": 7}


def test_every_contender_but_the_limit_sleeps_for_the_policy(capsys, tmp_path):
    options = ["--num-workers=1", "--peers=limit,sync", "--batch-size=2", "--policy-seconds=0.05"]
    assert main(["bench", *SHORT, *options, "--json=out"]) == 0
    report = json.loads((tmp_path / "out").read_text())
    assert report["policy_seconds"] == 0.05
    printed = capsys.readouterr().out
    assert "limit: a bare loop" in printed and "vecenv batched: each" in printed
    fastest = {name: max(result["rounds"]) for name, result in report["results"].items()}
    assert fastest.pop("limit") > 4 / 0.05
    for name, rate in fastest.items():
        assert rate <= (2 if name == "vecenv Pool" else 4) / 0.05, name


@pytest.mark.parametrize("space", [Discrete(3, start=5), Box(-0.1, 0.2, (2,))])
def test_the_torch_policy_samples_varied_actions_within_the_space(space):
    actions = torch_policy(Box(-1, 1, (4,), np.float64), space)(np.zeros((200, 4)))
    assert actions in batch_space(space, 200)
    assert len(np.unique(actions)) >= 3


def test_the_torch_policy_acts_on_every_contenders_observations(monkeypatch, capsys):
    sizes = []

    def spy(*spaces):
        policy = torch_policy(*spaces)
        sizes.append(seen := set())
        return lambda observations: seen.add(observations.shape) or policy(observations)

    monkeypatch.setattr("vecenv.tools.bench.torch_policy", spy)
    options = ["--torch-policy", "--num-workers=1", "--batch-size=2", "--peers=sync,no-workers"]
    assert main(["bench", "Pendulum-v1", *SHORT, *options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["torch_policy"]
    assert dict(zip(report["results"], sizes, strict=True)) == {
        "vecenv": {(4, 3)},
        "vecenv Pool": {(2, 3)},
        "vecenv num_workers=0": {(4, 3)},
        "Gymnasium Sync": {(4, 3)},
    }


def test_the_torch_policy_without_torch_gives_the_install_command(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert main(["bench", "--torch-policy"]) == 2
    assert 'pip install ".[torch]"' in capsys.readouterr().err


@pytest.mark.needs("envpool")
def test_envpool_and_ale_join_for_an_atari_task(capsys):
    pytest.importorskip("envpool")
    options = ["--num-envs=2", "--num-workers=1", "--peers=envpool,ale", "--policy-seconds=0.05"]
    assert main(["bench", "Pong-v5", *SHORT, *options, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert all(max(result["rounds"]) <= 2 / 0.05 for result in results.values())
    libraries = ("vecenv.envpool", "EnvPool", "ale-py")
    assert set(results) == {"vecenv"} | {
        f"{name} {mode}" for name in libraries for mode in ("sync", "async")
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "CartPole"),
        (["no_such_module:make"], "no_such_module"),
        (["CartPole-v1", "gravity"], "KEY=VALUE"),
        (["CartPole-v1", "--peers=sink"], "'sink'"),
        (["CartPole-v1", "--num-envs=4", "--batch-size=3"], "divide"),
        (["FrozenLake-v1", "--num-workers=0", "--torch-policy"], "found Discrete and Discrete"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_rounds_alternate_and_ratios_pair_them_up():
    order = []

    def contender(name, rates):
        remaining = iter([0, *rates])  # The first is the warm-up.
        return lambda: contextlib.nullcontext(lambda _: order.append(name) or next(remaining))

    rates = measure({"a": contender("a", [2, 30, 8]), "b": contender("b", [1, 10, 16])}, 3, 1)
    assert "".join(order[2:]) == "abbaab"
    summary = summarise(rates)["a"]
    assert (summary["steps_per_second"], summary["times"]) == (8, {"b": 2})


def test_an_id_from_a_file_is_measured_in_its_batched_form_too(tmp_path):
    line = "gym.register('Own-v0', spec.entry_point, vector_entry_point=spec.vector_entry_point)"
    (tmp_path / "own.py").write_text(
        f"import gymnasium as gym\nspec = gym.spec('CartPole-v1')\n{line}"
    )
    command = [sys.executable, "-m", "vecenv", "bench", "own.py:Own-v0", *SHORT, "--num-workers=0"]
    printed = subprocess.check_output([*command, "--peers=", "--json"])
    assert list(json.loads(printed)["results"]) == ["vecenv", "vecenv batched"]
