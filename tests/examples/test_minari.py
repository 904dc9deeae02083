"""The manual's lines that write a collector's episodes to a Minari dataset."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from tests.support.pages import ROOT, python_blocks

# Minari asks for an author, a description and the like.
pytestmark = [pytest.mark.needs("minari"), pytest.mark.filterwarnings("ignore:`.*` is set to None")]
PAGE = ROOT / "docs" / "collecting.md"


def choose(_params, observations):
    return (observations[:, 2] > 0).astype(int)


def play(env, seed, steps):
    """The episodes that end within so many steps, each after the number of its last step."""
    observations, rows = [env.reset(seed=seed)[0]], []
    for step in range(steps):
        (action,) = choose(None, observations[-1][None])
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        rows.append((action, reward, terminated, truncated))
        if terminated or truncated:
            yield step, observations, *zip(*rows, strict=True)
            observations, rows = [env.reset()[0]], []


def test_the_dataset_holds_the_episodes_of_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari = pytest.importorskip("minari")
    env_fn, names = partial(gym.make, "CartPole-v1", max_episode_steps=40), {}
    exec(python_blocks(PAGE)[0], names)
    (code,) = python_blocks(PAGE, "minari")
    exec(code, names | {"env_fns": [env_fn] * 3, "policy": choose})

    played = [episode for seed in range(3) for episode in play(env_fn(), seed, 4 * 32)]
    played.sort(key=lambda episode: episode[0])
    stored = list(minari.load_dataset("cartpole/mine-v0", download=False))
    for found, (_, *expected) in zip(stored, played, strict=True):
        fields = "observations", "actions", "rewards", "terminations", "truncations"
        for field, values in zip(fields, expected, strict=True):
            np.testing.assert_array_equal(getattr(found, field), values, strict=True)
    assert {bool(episode.terminations[-1]) for episode in stored} == {False, True}
