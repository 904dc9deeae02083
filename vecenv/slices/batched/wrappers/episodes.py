"""Wrappers that check, limit or count episodes."""

from typing import Any

from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.layer import Layer


class Idle(Layer):
    """A wrapper that does nothing in a step. The stack makes no layer for it."""

    saving = 0.3

    @staticmethod
    def is_ready(instance: Any) -> bool:
        """False while the wrapper has yet to check something, which it does on the plain path."""
        return True


class OrderEnforcing(Idle):
    @staticmethod
    def is_ready(instance: Any) -> bool:
        return instance._has_reset


class PassiveEnvChecker(Idle):
    @staticmethod
    def is_ready(instance: Any) -> bool:
        return instance.checked_step and getattr(instance, "checked_data_reuse", True)


class TimeLimit(Layer):
    saving = 0.2

    def step(self, batch: Batch) -> None:
        self.inner.step(batch)
        wrappers = self.objects
        for env in batch.ids:
            wrapper = wrappers[env]
            try:
                wrapper._elapsed_steps = elapsed = wrapper._elapsed_steps + 1
                if elapsed >= wrapper._max_episode_steps:
                    batch.truncated.add(env)
            except TypeError as error:
                batch.errors[env] = error
        if batch.errors:
            batch.drop_failed()


class Statistics(Layer):
    """Counts the steps within an episode, and leaves the last one to the real wrapper."""

    def step(self, batch: Batch) -> None:
        self.inner.step(batch)
        wrappers, count = self.objects, self.count
        ended = batch.terminated | batch.truncated
        for env, reward in zip(batch.ids, batch.rewards):  # noqa: B905
            try:
                if env in ended:
                    result = None, reward, *batch.flags(env), batch.info(batch.row(env))
                    batch.infos[env] = self.finish_for_real(env, result)[4]
                else:
                    count(wrappers[env], reward)
            except Exception as error:
                batch.errors[env] = error
        if batch.errors:
            batch.drop_failed()

    def count(self, wrapper: Any, reward: Any) -> None:
        raise NotImplementedError


class RecordEpisodeStatistics(Statistics):
    def count(self, wrapper: Any, reward: Any) -> None:
        wrapper.episode_returns += reward
        wrapper.episode_lengths += 1


class Monitor(Statistics):
    def step(self, batch: Batch) -> None:
        if any(self.objects[env].needs_reset for env in batch.ids):
            self.step_each(batch)  # It refuses, before the env beneath is stepped.
        else:
            super().step(batch)

    def count(self, wrapper: Any, reward: Any) -> None:
        wrapper.rewards.append(float(reward))
        wrapper.total_steps += 1
