"""Plays one episode from each of a range of seeds."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.errors import VecEnvError
from vecenv.evaluation.stacks import Stack, Step
from vecenv.slices import scoring
from vecenv.slices.scoring import Episode

_SUSPICIOUS_STEPS = 30_000
"""An episode this long may be endless. The longest common time limit is Atari's 27,000."""


class Player:
    """Shares the episodes out among a stack's envs: env i plays i, i + num_envs and so on.

    If the stack cannot reset single envs, they play in rounds, each begun by a reset of all. An env
    that waits for the next round, or is no longer needed, plays episodes that are not counted.
    """

    def __init__(self, stack: Stack, seeds: range, max_steps: int | None) -> None:
        self._stack, self._seeds, self._max_steps = stack, seeds, max_steps
        self._rules = stack.rules()
        self._tally = scoring.Tally(self._rules)
        self._numbers = np.arange(stack.num_envs)
        """The episode that each env plays, or will play next."""
        self._playing = np.zeros(stack.num_envs, bool)
        """The envs whose running episode counts."""
        self._warned = False

    def play(self, act: Callable[[Any, np.ndarray], Any]) -> Iterator[tuple[int, Episode]]:
        """Yield each episode with its seed, as it ends."""
        stack, left = self._stack, len(self._seeds)
        nobody, everyone = np.zeros(stack.num_envs, bool), np.ones(stack.num_envs, bool)
        observations, starts = self._begin(everyone), everyone
        due = nobody  # The envs whose next step is a reset.
        while True:
            step = stack.step(act(observations, starts))
            for episode in self._finished(step, self._playing & ~due):
                left -= 1
                yield self._seed(episode.env), episode
                self._playing[episode.env] = False
                self._numbers[episode.env] += stack.num_envs
            if not left:
                return

            observations, ended = step.observations, step.terminated | step.truncated
            if stack.resets_singly:
                begin = ~self._playing & (self._numbers < len(self._seeds))
            else:
                begin = nobody if self._playing.any() else everyone
            if stack.mode is AutoresetMode.DISABLED and (stopped := ended & ~begin).any():
                if (stopped & self._playing).any():  # Such as after a lost life.
                    observations = stack.reset_some(stopped, None)
                else:
                    stack.reset_unneeded(stopped)
            if begin.any():
                observations = self._begin(begin)
            if stack.mode is AutoresetMode.NEXT_STEP:
                starts, due = begin | due, ended & ~begin
            else:
                starts = begin | ended

    def _seed(self, env: int) -> int:
        return self._seeds.start + self._numbers.item(env)

    def _begin(self, mask: np.ndarray) -> Any:
        """Reset these envs for their next episodes, and return the observations of all."""
        stack, envs = self._stack, np.flatnonzero(mask).tolist()
        stack.run(scoring.abandon_game, [env for env in envs if self._rules[env].lives])
        self._playing |= mask & (self._numbers < len(self._seeds))
        seeds = [self._seed(env) for env in range(stack.num_envs)]
        if mask.all() and seeds == [*range(seeds[0], seeds[0] + len(seeds))]:
            return stack.reset(seeds[0])
        return stack.reset_some(mask, seeds)

    def _finished(self, step: Step, acted: np.ndarray) -> Iterator[Episode]:
        """The counted episodes that this step has ended, or has brought to `max_steps`."""
        tally, resets_at_once = self._tally, self._stack.mode is AutoresetMode.SAME_STEP
        for episode in tally.add(acted, *step[1:]):
            if episode.info.get("restarted"):
                raise VecEnvError(
                    f"env {episode.env} was restarted in the episode with seed "
                    f"{self._seed(episode.env)}, so that has no true return. Evaluate again; the "
                    "log says what failed."
                )
            yield episode if resets_at_once else self._as_recorded(episode)
        if self._max_steps is not None:
            for env in np.flatnonzero(tally.steps >= self._max_steps).tolist():
                yield self._as_recorded(tally.end(env, step.info_of(env)))
        elif not self._warned and tally.steps.max() >= _SUSPICIOUS_STEPS:
            self._warned = True
            warnings.warn(
                f"The episode with seed {self._seed(tally.steps.argmax().item())} has not ended "
                f"after {_SUSPICIOUS_STEPS:,} steps, and may never. Pass max_steps to evaluate().",
                stacklevel=1,
            )

    def _as_recorded(self, episode: Episode) -> Episode:
        """The episode with its recording wrapper's sums, if it was cut off above that wrapper."""
        rule = self._rules[episode.env]
        if rule.atari or not rule.recorded or scoring.record_in(episode.info, rule):
            return episode
        ((total, length),) = self._stack.run(scoring.record_so_far, [episode.env])
        return episode._replace(total=total, length=length)
