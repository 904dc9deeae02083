"""What counts as an episode, and what its return is.

- Where a wrapper records episodes, its record has the return and the length. So a reward that is
  clipped or scaled above that wrapper does not count.
- A lost life in an Atari game is no episode's end, if a whole game's score can be had: from a
  record beneath the wrapper that ends lives, or from the infos of `vecenv.envs.AtariEnv`.
- Otherwise each termination or truncation ends an episode, whose return is the sum of its rewards.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Wrapper

from vecenv.envs.atari import AtariEnv

# By package and name, since importing SB3's classes would import torch.
_RECORDERS = {
    ("gymnasium", "RecordEpisodeStatistics"),
    ("stable_baselines3", "Monitor"),
    ("stable_baselines3", "VecMonitor"),
    ("vecenv", "RecordEpisodeStatistics"),
}
_GAME_WAS_OVER = "was_real_done"
"""The flag of `EpisodicLifeEnv`, in every library that has it, which allows a reset to reset."""


class Rule(NamedTuple):
    """How one env's episodes are counted."""

    key: str = "episode"
    """Where an info has the record of an episode."""
    recorded: bool = False
    """Whether one of the env's own wrappers makes that record."""
    lives: bool = False
    """Whether a wrapper terminates at each lost life, and then resets without a new game."""
    atari: bool = False
    """Whether the true reward and the game's end are in the infos of an `AtariEnv`."""


class Episode(NamedTuple):
    env: int
    total: Any
    """The return: a number, or an array if rewards are vectors."""
    length: int
    info: dict[str, Any]
    """That of its last step."""


class Tally:
    """Follows the episodes of a batch of envs, given each one's `rule_of`."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.steps = np.zeros(len(rules), int)
        """The actions that each env has taken in its running episode."""
        self.scores_in_info = np.array([rule.atari for rule in rules])
        """Marks the envs whose `info["reward"]` counts in place of their reward."""
        self._rules = rules
        self._totals: Any = np.zeros(len(rules))

    def add(
        self,
        acted: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        info_of: Callable[[int], dict[str, Any]],
    ) -> list[Episode]:
        """Count a step of the envs that `acted` marks, and return the episodes that it ended.

        `info_of(env)` is the info of that step, and not of a same-step reset which followed.
        """
        if rewards.ndim > self._totals.ndim:
            self._totals = np.zeros(rewards.shape)
        self.steps += acted
        plain = acted & ~self.scores_in_info
        self._totals[plain] += rewards[plain]
        for env in np.flatnonzero(acted & self.scores_in_info).tolist():
            self._totals[env] += info_of(env).get("reward", 0.0)

        ended = np.flatnonzero(acted & (terminated | truncated)).tolist()
        episodes = [self._episode_at_an_end(env, truncated[env], info_of(env)) for env in ended]
        return [*filter(None, episodes)]

    def add_steps(
        self, scores: np.ndarray, ends: Iterable[tuple[int, int, bool, dict[str, Any]]]
    ) -> list[Episode]:
        """`add`, for many steps of all the envs.

        Args:
            scores: `[steps, envs]`: the rewards, or `info["reward"]` for envs in `scores_in_info`.
            ends: In order, each step and env that ended, whether by a truncation, and its info.
        """
        episodes, counted = [], 0
        for step, env, truncated, info in ends:
            if step >= counted:
                self._count(scores[counted : step + 1])
                counted = step + 1
            episodes.append(self._episode_at_an_end(env, truncated, info))
        self._count(scores[counted:])
        return [*filter(None, episodes)]

    def _count(self, scores: np.ndarray) -> None:
        self.steps += len(scores)
        for row in scores:  # One by one, since a sum in another order differs in its last bits.
            self._totals += row

    def _episode_at_an_end(self, env: int, truncated: bool, info: dict[str, Any]) -> Episode | None:
        """The episode that a termination or truncation ends, or None if it only cost a life."""
        rule = self._rules[env]
        record = None if rule.atari else record_in(info, rule)
        if rule.atari:
            over = info.get("terminated")
        else:
            over = record or not (rule.lives and rule.recorded)
        if not (over or truncated):
            return None
        episode = self.end(env, info)
        return Episode(env, *record, info) if record else episode

    def end(self, env: int, info: dict[str, Any]) -> Episode:
        """End the env's episode with the sums so far, and count a new one from here."""
        episode = Episode(env, self._totals[env].copy(), self.steps.item(env), info)
        self._totals[env], self.steps[env] = 0, 0
        return episode


def record_in(info: dict[str, Any], rule: Rule) -> tuple[Any, int] | None:
    """The return and the length that a wrapper has put in an info."""
    record = info.get(rule.key)
    if isinstance(record, Mapping) and "r" in record and "l" in record:
        return np.squeeze(record["r"]).astype(float)[()], np.asarray(record["l"]).item()
    return None


def inside_out(env: Env) -> list[Any]:
    """An env and its wrappers, innermost first."""
    return [*inside_out(env.env), env] if isinstance(env, Wrapper) else [env]


def rule_of(env: Env, key: str = "episode") -> Rule:
    """`key` is where a record is looked for if none of the env's own wrappers makes one."""
    layers = inside_out(env)
    core, own_key = layers[0], record_key(layers)
    return Rule(
        key=own_key or key,
        recorded=own_key is not None,
        lives=any(hasattr(layer, _GAME_WAS_OVER) for layer in layers),
        atari=isinstance(core, AtariEnv) and bool(core._episodic_life or core._reward_clip),
    )


def record_key(layers: Iterable[Any]) -> str | None:
    """The info key of the first of these wrappers that records episodes, if any does."""
    if (recorder := _recorder(layers)) is None:
        return None
    return vars(recorder).get("_stats_key", vars(recorder).get("_key", "episode"))


def record_so_far(env: Env) -> tuple[Any, int]:
    """The return and the length that the env's recording wrapper has for an unfinished episode."""
    recorder = _recorder(inside_out(env))
    if "rewards" in vars(recorder):  # SB3's Monitor
        return sum(recorder.rewards), len(recorder.rewards)
    return recorder.episode_returns, recorder.episode_lengths


def abandon_game(env: Env) -> None:
    """Make the next reset begin a new game, though the running one has lives left."""
    for layer in inside_out(env):
        if hasattr(layer, _GAME_WAS_OVER):
            setattr(layer, _GAME_WAS_OVER, True)


def _recorder(layers: Iterable[Any]) -> Any:
    for layer in layers:
        names = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(layer).__mro__}
        if names & _RECORDERS:
            return layer
    return None
