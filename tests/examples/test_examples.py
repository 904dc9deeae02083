"""Each example runs, and does what it is there to show."""

import io
import json
import os
import signal
import subprocess
import sys
import zlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.examples.scripts import ROOT, assert_has_a_curve, load
from tests.support.fronts import finish, script, start

ppo = load("ppo")


def best_mean(episodes, window):
    returns = [total for _, total in episodes]
    return np.convolve(returns, np.ones(window) / window, "valid").max()


class Solved(Exception):
    pass


@pytest.mark.parametrize(("lag", "goal"), [("0", 475), ("1", 200)])
def test_ppo_learns_cartpole(lag, goal, monkeypatch):
    def stop_when_solved(episodes):
        if len(episodes) >= 20 and best_mean(episodes, 20) >= goal:
            raise Solved(episodes)

    # It is called after each update. Most of the run comes after the goal.
    monkeypatch.setattr(ppo, "report", stop_when_solved)
    with pytest.raises(Solved) as solved:
        ppo.main(["--lag", lag])
    assert np.mean([total for _, total in solved.value.args[0][:20]]) < 50


def test_ppo_saves_its_curve():
    assert ppo.main(["--steps", "2048"])
    assert_has_a_curve("curve-ppo.png")


@pytest.mark.parametrize("line", ["--env CartPole-v1", "--env Pendulum-v1 --normalize"])
def test_ppo_plays_the_same_episodes_as_on_gymnasium(line):
    import torch

    from benchmarks.step_loop import StepLoop

    def act(agent, observations):
        """A worker has its own random numbers, so these depend only on what is seen."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(zlib.crc32(observations))
            return ppo.act(agent, observations)

    args = ppo.parse_arguments(f"{line} --num-envs 2 --steps 1024 --epochs 2".split())
    arguments = [partial(ppo.make_env, args)] * 2, act, args.rollout
    with vecenv.Collector(*arguments, num_workers=1) as collector:
        episodes = ppo.train(collector, args)
    assert len(episodes) >= 4
    assert episodes == ppo.train(StepLoop(gym.vector.SyncVectorEnv, *arguments, seed=0), args)


def test_ppo_killed_and_resumed_ends_with_the_weights_of_an_unbroken_run(monkeypatch):
    import torch

    line = "--env Pendulum-v1 --normalize --num-envs 2 --steps 1024 --epochs 1 --lag 1 --checkpoint"
    # `report` is called after each checkpoint. The third call kills the trainer.
    killer = f"""
        import itertools, os, signal, sys
        sys.path.insert(0, {str(ROOT / "examples")!r})
        import ppo
        calls = itertools.count(1)
        ppo.report = lambda _: next(calls) == 3 and os.kill(os.getpid(), signal.SIGKILL)
        ppo.main()
        """
    code, _, errors = finish(start(script(killer), *line.split(), "killed.pt"))
    assert code == -signal.SIGKILL, errors
    early, runs = torch.load("killed.pt")["agent"], []
    monkeypatch.setattr(ppo, "save_curve", lambda *_: None)
    for path in ("killed.pt", "unbroken.pt"):
        seed = str(int(path == "killed.pt"))  # So only the checkpoint can lead to those weights.
        runs.append((ppo.main([*line.split(), path, "--seed", seed]), torch.load(path)["agent"]))
    (episodes, resumed), (expected, unbroken) = runs
    assert episodes == expected
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)
    assert not torch.equal(early["log_std"], unbroken["log_std"])


@pytest.fixture
def multi_agent(monkeypatch):
    pytest.importorskip("mpe2")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return load("ppo_multi_agent")


def test_the_multi_agent_example_plays_whole_episodes_for_each_agent(multi_agent):
    episodes = multi_agent.main(["--num-envs", "12", "--steps", "1200"])
    # Two rollouts of 50 steps of 12 agents. An episode has 25 steps.
    assert [step for step, _ in episodes] == [600] * 24 + [1200] * 24
    assert_has_a_curve("curve-multi-agent.png")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_multi_agent_example_learns(multi_agent):
    returns = [total for _, total in multi_agent.main([])]
    assert np.mean(returns[-1200:]) > np.mean(returns[:1200]) + 4


def test_the_pixel_example_runs_as_a_script_on_vizdoom():
    line = "--num-envs 2 --steps 256 --epochs 1 --curve doom.png"
    run = subprocess.run(
        [sys.executable, ROOT / "examples/ppo_pixels.py", *line.split()],
        capture_output=True,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )
    assert run.returncode == 0, run.stderr
    assert "VizdoomBasic-v1: return" in run.stdout and "100%" in run.stdout
    assert_has_a_curve("doom.png")


def test_the_pixel_example_plays_the_same_atari_games_as_on_gymnasium():
    example = load("ppo_pixels")
    line = "--game breakout --num-envs 2 --steps 640 --epochs 1"
    args = example.parse_arguments(line.split())
    env_fns = [partial(example.make_env, args.game)] * 2
    with vecenv.AsyncVectorEnv(env_fns) as envs:
        episodes = example.train(envs, args)
    assert episodes and episodes == example.train(gym.vector.SyncVectorEnv(env_fns), args)


def test_the_nethack_example_logs_timings(capsys):
    pytest.importorskip("nle")
    line = "--num-envs 4 --steps 512 --rollout 32 --episode-steps 30"
    episodes = load("ppo_nethack").main(line.split())
    with open("nethack.jsonl") as log:
        lines = [json.loads(line) for line in log]
    assert [line["step"] for line in lines] == [128, 256, 384, 512]
    assert lines[-1]["episodes"] == len(episodes) >= 16
    assert lines[-1]["step_seconds/mean"] > 0 and lines[-1]["worker/0/restarts"] == 0
    assert "restarts" in capsys.readouterr().out
    assert_has_a_curve("curve-nethack.png")


def test_the_nethack_example_trains_on_through_a_crash(monkeypatch):
    pytest.importorskip("nle")
    example, sizes, log = load("ppo_nethack"), [], io.StringIO()
    line = "--num-envs 2 --steps 48 --rollout 8"
    args = example.parse_arguments(line.split())
    update = example.update

    def update_and_kill_once(*arguments):
        update(*arguments)
        sizes.append(len(arguments[-1]))
        if len(sizes) == 1:
            os.kill(envs.workers[1].pid, signal.SIGKILL)

    monkeypatch.setattr(example, "update", update_and_kill_once)
    env_fns = [partial(example.make_env, args.env, 100)] * 2
    with vecenv.AsyncVectorEnv(env_fns, num_workers=2, on_failure="restart") as envs:
        episodes = example.train(envs, args, log)
    # Two actions are left out: the one that met the crash, and the one that the reset used up.
    assert sizes == [16, 14, 16] and episodes == []
    lines = map(json.loads, log.getvalue().splitlines())
    assert [line["worker/1/restarts"] for line in lines] == [0, 1, 1]


def test_the_nethack_agent_sees_its_hero_in_the_middle():
    nethack = pytest.importorskip("nle.nethack")
    example = load("ppo_nethack")
    with vecenv.AsyncVectorEnv([partial(example.make_env, "NetHackScore-v0", 9)] * 3) as envs:
        agent = example.Agent(envs.single_observation_space, envs.single_action_space)
        around, _ = agent.look(envs.reset(seed=0)[0])
    monsters = [nethack.permonst(nethack.glyph_to_mon(g)) for g in around[:, 4, 4].tolist()]
    assert [monster.mname for monster in monsters] == ["monk"] * 3


@pytest.mark.parametrize("name", ["ppo", "ppo_pixels", "ppo_nethack", "custom_env"])
def test_too_few_steps_are_refused(name, capsys):
    with pytest.raises(SystemExit):
        load(name).main(["--steps", "5"])
    assert "--steps" in capsys.readouterr().err.splitlines()[-1]


def test_the_custom_env_is_checked_tuned_learnt_and_filmed(capsys):
    from PIL import Image

    line = "--num-envs 8 --steps 16000 --tune-seconds 1"
    returns = [total for _, total in load("custom_env").main(line.split())]
    assert np.mean(returns[-40:]) > 3 * np.mean(returns[:16])
    printed = capsys.readouterr().out
    assert "sibling" in printed and "envs = vecenv." in printed
    assert_has_a_curve("curve-forager.png")
    with Image.open("forager.gif") as film:
        assert film.n_frames > 40
        tiles = np.asarray(film.convert("RGB")).reshape(3, 74, 3, 74, 3).swapaxes(1, 2)
    foragers = (tiles == (30, 60, 160)).all(-1).sum((2, 3))
    assert foragers.ravel().tolist() == [8 * 8] * 8 + [0]


def test_the_custom_env_example_stops_at_a_fault(monkeypatch):
    example = load("custom_env")
    monkeypatch.setattr(example.Forager, "observe", lambda _: np.full(2, 5, np.float32))
    with pytest.raises(SystemExit, match="Mend the faults"):
        example.main([])
