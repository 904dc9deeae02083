"""`check` finds each defect, and only that."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.tools import defects
from vecenv.cli import main
from vecenv.tools.checking import probe
from vecenv.tools.checking.values import fingerprints, misfit

check = partial(vecenv.check, steps=40)


def test_a_sound_env_with_a_child_process_and_times_in_its_infos_passes():
    findings = check(defects.Tidy)
    assert [finding.status for finding in vars(findings).values()] == ["ok"] * 7
    assert "Tidy has no batched form" in findings.path.detail
    assert findings.ok


@pytest.mark.parametrize(
    ("env_fn", "question", "detail", "remedy"),
    [
        (defects.Unseeded, "seed", "ineffective", "self.np_random"),
        (defects.SeededOnce, "seed", "observation['noise'] differs at reset 2", "each reset"),
        (defects.Remembering, "seed", "a used one, seeded again, is not", "carries over"),
        (defects.SharedGenerator, "sibling", "observation['noise'] differs", "num_workers"),
        (defects.SharedCanvas, "sibling", "the rendered frame differs", "num_workers"),
        (defects.SharedLibrary, "sibling", "died of SIGSEGV in step", "num_workers"),
        (defects.OutOfBounds, "observations", "['noise'] holds 1.5 at [1], outside", "clip"),
        (defects.Untidy, "processes", "left 1 running:\n  sleep 987", "close()"),
        (partial(defects.Failing, "segfault"), "runs", "died of SIGSEGV in step", "record_dir"),
        (partial(defects.Failing, "exit"), "runs", "exited (3) in step", "restart"),
        (partial(defects.Failing, "oops"), "runs", "in step: KeyError: 'oops'", "debugger"),
        (dict, "runs", "must return a Gymnasium env", "Mend"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_defect_is_the_one_fault_and_has_its_remedy(
    env_fn, question, detail, remedy, monkeypatch
):
    # Other tests in this process may have started OpenGL, and fresh processes are slow to start.
    monkeypatch.setattr(probe, "AsyncVectorEnv", partial(probe.AsyncVectorEnv, context="fork"))
    findings = check(env_fn)
    assert list(findings.faults) == [question], findings
    assert detail in findings.faults[question].detail
    assert remedy in findings.faults[question].remedy
    assert not findings.ok
    if "died" in detail:  # The stack shows the env's code, and not the check's.
        assert probe.__file__ not in str(findings)


def test_an_env_that_seeds_a_global_generator_passes_since_each_has_its_own(monkeypatch):
    monkeypatch.setattr(probe, "AsyncVectorEnv", partial(probe.AsyncVectorEnv, context="fork"))
    assert check(defects.GloballySeeded).ok


@pytest.mark.parametrize(
    ("env_fn", "status", "detail"),
    [
        (partial(gym.make, "CartPole-v1"), "ok", "exactly from state_dict()"),
        (defects.Elsewhere, "fault", "loads, but reward differs at step 1"),
    ],
)
def test_it_says_whether_an_env_resumes(env_fn, status, detail, monkeypatch):
    monkeypatch.setattr(probe, "AsyncVectorEnv", partial(probe.AsyncVectorEnv, context="fork"))
    resumes = check(env_fn, steps=12).resumes
    assert (resumes.status, detail in resumes.detail) == (status, True), resumes


def test_a_hang_is_a_finding_and_leaves_the_other_questions_open():
    findings = check(partial(defects.Failing, "hang"), timeout=4)
    assert "hung in step" in findings.runs.detail
    assert {findings.seed.status, findings.sibling.status, findings.processes.status} == {"unknown"}


@pytest.mark.needs("nle")
def test_the_seed_of_raw_nethack_is_ineffective_and_the_remedy_works():
    pytest.importorskip("nle")
    from vecenv.envs.nethack import SeedNetHack

    raw = check(lambda: gym.make("nle:NetHackScore-v0"))
    assert list(raw.faults) == ["seed"], raw
    assert "ineffective" in raw.seed.detail and "SeedNetHack" in raw.seed.remedy
    assert raw.sibling.status == "unknown"
    mended = check(lambda: SeedNetHack(gym.make("nle:NetHackScore-v0", fix_moon_phase=True)))
    assert mended.ok, mended


BOX = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("space", "value", "words"),
    [
        (BOX, np.zeros(3, np.float32), "x has the shape (3,); its space has (2,)"),
        (BOX, np.zeros(2), "x has the dtype float64; its space has float32"),
        (BOX, np.array([0, np.nan], np.float32), "x holds nan at [1]"),
        (BOX, None, "x is None"),
        (spaces.Dict(a=BOX), {"b": 0}, "x has the keys ['b']; its space has ['a']"),
        (spaces.Tuple([BOX, spaces.Discrete(2)]), ([0, 0], 2), "x[1] is 2"),
        (spaces.Tuple([BOX]), (), "x has 0 parts; its space has 1"),
    ],
)
def test_a_misfit_is_described(space, value, words):
    assert words in misfit("x", space, value)


def test_fingerprints_follow_contents_and_not_addresses():
    class Thing:
        def __init__(self, content):
            self.content, self.itself = content, self

    things = [Thing(np.full(2000, 1.0)) for _ in range(3)]
    things[2].content[1000] = 2.0
    same, alike, other = (dict(fingerprints("x", np.array([thing]))) for thing in things)
    assert same == alike != other


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_fn": "CartPole-v1"}, TypeError, "env_fn must be a function"),
        ({"steps": 1}, ValueError, "steps must be an integer from 2 to"),
        ({"timeout": 0}, ValueError, "timeout must be a positive number"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        vecenv.check(**{"env_fn": defects.Sound, **arguments})


def test_the_command_exits_with_0_for_a_sound_env(capsys):
    assert main(["check", "Pendulum-v1", "g=3.7", "--steps", "40"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 7


def test_the_command_exits_with_1_on_a_fault_and_shows_where_it_crashed(capsys):
    assert main(["check", "tests.tools.defects:Failing", "how=segfault"]) == 1
    output = capsys.readouterr().out
    assert output.startswith("FAULT   runs") and "defects.py" in output and "Remedy:" in output


@pytest.mark.parametrize("command", ["check", "tune"])
@pytest.mark.parametrize("name", ["CartPoel-v1", "no_such_module:Id", "tests.support.timed:Typo"])
def test_a_mistyped_env_gets_one_line(capsys, command, name):
    assert main([command, name]) == 2
    output, errors = capsys.readouterr()
    assert not output and errors.count("\n") == 1 and f"cannot find {name}" in errors


def test_an_env_whose_results_cannot_leave_its_worker_is_not_passed():
    def make():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: None)

    findings = vecenv.check(make, steps=10)
    assert list(findings.faults) == ["runs"]
    assert "reward must be one number" in findings.runs.detail
