"""A plain loop over `SyncVectorEnv`, and envs and policies whose every step can be checked."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support.compare import assert_same
from tests.support.faults import FAULTS

FIELDS = ("obs", "actions", "rewards", "terminated", "truncated", "extras", "state")


def over(function, *nests):
    """`function` of each leaf of these nests, nested alike."""
    if isinstance(nests[0], dict):
        return {key: over(function, *(nest[key] for nest in nests)) for key in nests[0]}
    if isinstance(nests[0], tuple):
        return tuple(over(function, *parts) for parts in zip(*nests, strict=True))
    return function(*nests)


def copied(value):
    return np.array(value.detach().numpy() if hasattr(value, "detach") else value)


def stacked(rows):
    return over(lambda *leaves: np.stack(leaves), *rows)


class Loop:
    """`collect` gives a dict of what a batch must hold. `groups` are the rows that act together."""

    def __init__(self, env_fns, policy, steps, seed=0, initial_state=None, groups=(slice(None),)):
        self.envs = SyncVectorEnv(env_fns, autoreset_mode=AutoresetMode.SAME_STEP)
        self.policy, self.steps, self.groups, count = policy, steps, groups, len(env_fns)
        self.obs, _ = self.envs.reset(seed=seed)
        self.initial = self.state = None
        if initial_state is not None:
            self.initial = over(copied, initial_state)
            self.state = over(lambda leaf: np.stack([leaf] * count), self.initial)
        self.returns, self.lengths = np.zeros(count), np.zeros(count, int)

    def act(self, params):
        given = (self.obs,) if self.state is None else (self.obs, self.state)
        parts = [
            over(copied, self.policy(params, *over(lambda x, rows=rows: x[rows].copy(), given)))
            for rows in self.groups
        ]
        order = np.concatenate([np.arange(self.envs.num_envs)[rows] for rows in self.groups])
        return over(lambda *leaves: np.concatenate(leaves)[order.argsort()], *parts)

    def collect(self, params=None):
        first, state = over(copied, self.obs), self.state and over(copied, self.state)
        rows, episodes = [], []
        for _ in range(self.steps):
            actions, extras, *new_state = self.act(params)
            self.obs, rewards, terminated, truncated, info = self.envs.step(over(copied, actions))
            following, self.state = over(copied, self.obs), new_state[0] if new_state else None
            self.returns += rewards
            self.lengths += 1
            for env in np.flatnonzero(terminated | truncated):
                put = partial(lambda env, array, value: array.__setitem__(env, value), env)
                over(put, following, info["final_obs"][env])
                if new_state:
                    over(put, self.state, self.initial)
                episodes.append((self.returns[env], self.lengths[env], env))
                self.returns[env] = self.lengths[env] = 0
            rows.append(over(copied, (self.obs, actions, rewards, terminated, truncated, extras)))
            rows[-1] += (following,)
        *columns, following = stacked(rows)
        columns[0] = over(lambda one, rest: np.concatenate([one[None], rest]), first, columns[0])
        fields = dict(zip(FIELDS, [*columns, state], strict=True))
        return {**fields, "next_obs": following, "episodes": episodes}


def contents(batch):
    """A batch in the form that `Loop.collect` gives."""
    episodes = batch.episodes
    return {
        **{name: getattr(batch, name) for name in FIELDS},
        "next_obs": batch.next_obs(),
        "episodes": [*zip(episodes.returns, episodes.lengths, episodes.env_ids, strict=True)],
    }


def assert_equal(batch, expected):
    assert_same(contents(batch), expected if isinstance(expected, dict) else contents(expected))


class Walk(gym.Env):
    """Observes its position and its episode's steps. Episodes end in either way, at any length.

    While the file `fuse` exists, step number `at` of the env's life, or with `in_reset` its first
    automatic reset, removes that file and suffers `fault`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, fault=None, at=None, in_reset=False, fuse="fuse"):
        self.gain, self.lived, self.plan, self.fuse = 1.0, 0, (fault, at, in_reset), fuse

    def suffer(self):
        if os.path.exists(self.fuse):
            os.unlink(self.fuse)
            FAULTS[self.plan[0]]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.plan[2] and self.lived:
            self.suffer()
        self.position, self.steps = self.np_random.random() + (options or {}).get("start", 0), 0
        self.length = self.np_random.integers(3, 9)
        return np.array([self.position, 0.0]), {}

    def step(self, action):
        if self.lived == self.plan[1]:
            self.suffer()
        self.position += float(action[0])
        self.steps, self.lived = self.steps + 1, self.lived + 1
        ended, odd = bool(self.steps == self.length), bool(self.length % 2)
        info = {"steps": self.steps, "dtype": str(action.dtype)} if ended else {"on": 1.0}
        observation = np.array([self.position, self.steps])
        return observation, self.gain * self.position, ended and odd, ended and not odd, info


def walks(count=4, culprit=None, **plan):
    return [partial(Walk, **plan) if env == culprit else Walk for env in range(count)]


def steer(params, obs):
    """Each row depends only on its own env, so no grouping of the envs changes a bit."""
    return np.cos(obs[:, :1] * (params or 1.0)), {"seen": obs[:, 0] + (params or 0.0)}


def remember(params, obs, state):
    total = state["total"] + obs[:, :1]
    count, last = state["rest"]
    new = {"total": total, "rest": (count + 1, obs.astype(np.float32))}
    return np.sin(total + last[:, :1]), {"count": count}, new


MEMORY = {"total": np.ones(1), "rest": (0, np.zeros(2, np.float32))}


def assert_consistent(batch):
    """Every row of a batch of `Walk`s is a true step or a marked one, whatever was restarted."""
    obs, following, real = batch.obs, batch.next_obs(), ~batch.restarted
    moved = obs[:-1] + np.concatenate([batch.actions, np.ones_like(batch.actions)], -1)
    assert np.array_equal(following[real], moved[real])
    assert np.array_equal(batch.rewards, np.where(real, following[..., 0], 0))
    assert np.array_equal(following[~real], obs[:-1][~real])
    assert batch.truncated[~real].all() and not batch.terminated[~real].any()
    ended = batch.terminated | batch.truncated
    assert np.array_equal(obs[1:, :, 1] == 0, ended)
    assert np.array_equal(batch.episodes.lengths, following[ended & real][:, 1])
    assert [info["steps"] for info in batch.episodes.infos] == batch.episodes.lengths.tolist()
