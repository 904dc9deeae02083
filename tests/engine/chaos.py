"""Kills, stops and interrupts a run at random moments, and checks every transition.

The seed fixes the faults, their victims and the delays between them; where each lands is up to the
scheduler. Run it as `python -m tests.engine.chaos FRONT MODE CONTEXT FAULTS SEED [KIND ...]`.
"""

import collections
import contextlib
import faulthandler
import functools
import json
import logging
import os
import random
import signal
import sys
import warnings

import gymnasium as gym
import numpy as np
from gymnasium.error import NoAsyncCallError

import vecenv
from tests.support.faults import POISON, Probe, ends, following, observation_of
from tests.support.fronts import probes

ENVS, WORKERS = 7, 3
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "stop": signal.SIGSTOP}
KINDS = ["kill", "kill", "terminate", "stop", "interrupt", "interrupt", "segfault", "raise"]
HANG_SECONDS = 90


class Talker(gym.ObservationWrapper):
    """Repeats the state: as text, to put the side channel under fire, or else as a number."""

    def __init__(self, make, as_text):
        super().__init__(make())
        self.convert = str if as_text else int
        echo = gym.spaces.Text(20) if as_text else gym.spaces.Discrete(2**31)
        self.observation_space = gym.spaces.Dict(numbers=Probe.observation_space, echo=echo)

    def observation(self, observation):
        return {"numbers": observation, "echo": self.convert(observation[0])}


class Model:
    """Knows what one env may return next, from what it returned last and the action it got."""

    def __init__(self, name, mode, counts):
        self.name, self.mode, self.counts = name, mode, counts
        self.state = self.steps = self.seed = self.action = None
        self.gain, self.ended = 1.0, False

    def check(self, observation, reward, terminated, truncated, info):
        self.counts["transitions"] += 1
        restarted, action = info.get("restarted", False), self.action
        if action is None or self.ended:
            assert (reward, terminated, truncated) == (0, False, False)
            assert "action" not in info
            self._begin(observation, restarted)
            return
        over = terminated or truncated
        last, last_info = observation, info
        if over and self.mode == "SameStep":
            last, last_info = info["final_obs"], info["final_info"]
        if truncated:
            assert (reward, terminated, restarted) == (0, False, True)
            self.counts["episodes lost"] += 1
        else:
            assert action < 100, "a fatal action was survived"
            self.state, self.steps = following(self.state, action), self.steps + 1
            assert reward == self.gain * (1 + self.state % 7)
            assert (terminated, last_info["action"]) == (ends(self.state), action)
            assert not restarted or (over and self.mode == "SameStep")
        self.compare(last)
        self.ended = over
        if over and self.mode == "SameStep":
            self._begin(observation, restarted)

    def _begin(self, observation, restarted):
        self.state, self.steps, self.ended = int(observation["numbers"][0]), 0, False
        if self.seed is not None and not restarted:
            assert self.state == Probe().reset(seed=self.seed)[0][0]
        self.seed = None
        self.compare(observation)

    def compare(self, observation):
        expected = observation_of(self.name, self.state, self.steps)
        assert np.array_equal(observation["numbers"], expected), (observation, expected)
        assert int(observation["echo"]) == self.state


def row_of(info, row):
    """One env's part of a batched info."""
    found = {
        key: value for key, value in info.items() if f"_{key}" in info and info[f"_{key}"][row]
    }
    return {k: row_of(v, row) if isinstance(v, dict) else v[row] for k, v in found.items()}


class Chaos:
    def __init__(self, front, mode, context, faults, seed, kinds):
        self.counts = collections.Counter()
        self.models = [Model(env, mode, self.counts) for env in range(ENVS)]
        self.mode, self.left, self.kinds = mode, faults, kinds
        self.pace = 0.12 if context == "fork" else 0.6  # About the time that a restart takes.
        # Interrupts alone come fast, but each after some progress, or all would land in one wait.
        self.storm, self.progress = kinds == ("interrupt",), 0
        if self.storm:
            self.pace = 0.0005
        self.plan, self.dice = random.Random(seed), random.Random(seed + 1)
        self.kind, self.victim = self.plan.choice(kinds), self.plan.randrange(WORKERS)
        self.poison, self.inside = [], False
        start = functools.partial(
            front,
            [lambda make=make: Talker(make, seed % 4 < 2) for make in probes(ENVS, endless=False)],
            autoreset_mode=mode,
            context=context,
            num_workers=WORKERS,
            on_failure="restart",
            max_restarts=10 * faults,
            step_timeout=0.25,
            record_dir="crashes" if seed % 2 else None,
        )
        # The timeouts are short, to keep stops cheap. Only at first are they not survived, and
        # then a slow machine gets longer.
        start_timeout = 0.5 if context == "fork" else 3
        for tries_left in reversed(range(5)):
            try:
                self.envs = start(start_timeout=start_timeout)
                break
            except vecenv.StepTimeout:
                if not tries_left:
                    raise
                start_timeout *= 3

    def run(self):
        with self.envs:
            self.envs.set_attr("gain", [env + 0.5 for env in range(ENVS)])
            for model in self.models:
                model.gain = model.name + 0.5
            self.reset()
            signal.signal(signal.SIGINT, self._interrupt)
            signal.signal(signal.SIGALRM, self._strike)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            calm = 0
            while calm < 50:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                self.advance()
                calm += not (self.left or self.poison)
            self.counts["restarts"] = sum(worker.restarts for worker in self.envs.workers)
        faulthandler.cancel_dump_traceback_later()
        return self.counts

    def _interrupt(self, *_):
        if self.inside:  # This test's own book-keeping is not made to survive Ctrl-C.
            self.inside = False
            self.counts["interrupts raised"] += 1
            raise KeyboardInterrupt

    def _strike(self, *_):
        kind = self.kind
        stalled = self.storm and self.progress == self.counts["transitions"]
        too_soon = kind == "interrupt" and (stalled or not self.inside)
        if too_soon or (kind in SIGNALS and not self._signal_a_worker(SIGNALS[kind])):
            signal.setitimer(signal.ITIMER_REAL, self.dice.uniform(1e-5, 1e-3))
            return
        self.counts[kind] += 1
        self.left -= 1
        self.progress = self.counts["transitions"]
        self.kind, self.victim = self.plan.choice(self.kinds), self.plan.randrange(WORKERS)
        if self.left:  # Some come while the last one is still being dealt with.
            signal.setitimer(signal.ITIMER_REAL, 0.0002 + self.plan.expovariate(1 / self.pace))
        if kind == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
        elif kind not in SIGNALS:
            self.poison.append(POISON[kind])

    def _signal_a_worker(self, number):
        """Whether there was a living one to signal."""
        workers = self.envs.workers
        for worker in workers[self.victim :] + workers[: self.victim]:
            with contextlib.suppress(ChildProcessError):
                if not os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    os.kill(worker.pid, number)
                    return True
        return False

    def attempt(self, function, *args, **kwargs):
        """The result in a list, or an empty list after Ctrl-C."""
        try:
            self.inside = True
            result = function(*args, **kwargs)
            self.inside = False
        except KeyboardInterrupt:
            return []
        finally:
            self.inside = False
        return [result]

    def actions(self, envs):
        for env in envs:
            model = self.models[env]
            poison = self.poison and not model.ended
            model.action = self.poison.pop() if poison else self.dice.randrange(100)
        return np.array([self.models[env].action for env in envs])

    def expect_reset(self, envs, seed):
        for env in envs:
            self.models[env].action, self.models[env].seed = None, seed + env

    def check(self, envs, rows, observations, *rest):
        *columns, info = rest
        for env, row in zip(envs, rows, strict=True):
            observation = {key: batch[row] for key, batch in observations.items()}
            self.models[env].check(observation, *(c[row] for c in columns), row_of(info, row))


class VectorChaos(Chaos):
    def reset(self, envs=range(ENVS)):
        seed, mask = self.dice.randrange(2**30), np.isin(range(ENVS), envs)
        self.expect_reset(envs, seed)
        while not (done := self.attempt(self.envs.reset, seed=seed, options={"reset_mask": mask})):
            pass
        observations, info = done[0]
        self.check(envs, envs, observations, *np.zeros((3, ENVS)), info)
        for model in self.models:
            model.compare({key: batch[model.name] for key, batch in observations.items()})

    def advance(self):
        ended = [model.name for model in self.models if model.ended]
        if ended and self.mode == "Disabled":
            self.reset(ended)
        done = self.attempt(self.envs.step, self.actions(range(ENVS)))
        # If no step is pending, Ctrl-C came just before it was sent or just as it returned.
        with contextlib.suppress(NoAsyncCallError):
            if not done and self.dice.random() < 0.7:
                done = self.attempt(self.envs.step_wait)
        if done:
            self.check(range(ENVS), range(ENVS), *done[0])
        else:
            self.reset()


class PoolChaos(Chaos):
    def reset(self, envs=range(ENVS)):
        seed = self.dice.randrange(2**30)
        self.expect_reset(envs, seed)
        while not self.attempt(self.envs.async_reset, seed, env_id=list(envs)):
            pass

    def advance(self):
        if self.dice.random() < 0.01:  # Also brings back a batch that Ctrl-C took from recv().
            self.reset()
        try:
            done = self.attempt(self.envs.recv)
        except vecenv.SlotOwnershipError:
            assert self.counts["interrupts raised"]
            self.reset()
            return
        if not done:
            return
        envs = done[0][4]["env_id"].tolist()
        self.check(envs, range(len(envs)), *done[0])
        ended = [env for env in envs if self.models[env].ended and self.mode == "Disabled"]
        if ended:
            self.reset(ended)
        if envs := [env for env in envs if env not in ended]:
            actions = self.actions(envs)
            if not self.attempt(self.envs.send, actions, envs):
                with contextlib.suppress(vecenv.SlotOwnershipError):  # It had been sent after all.
                    self.envs.send(actions, envs)


def main(front, mode, context, faults, seed, *kinds):
    arguments = mode, context, int(faults), int(seed), kinds or KINDS
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", vecenv.StallWarning)
    if front == "vector":
        chaos = VectorChaos(vecenv.AsyncVectorEnv, *arguments)
    else:
        ordered = front == "ordered"

        def pool(env_fns, **options):
            return vecenv.Pool(env_fns, 3, ordered=ordered, **options)

        chaos = PoolChaos(pool, *arguments)
    print(json.dumps(chaos.run()))


if __name__ == "__main__":
    main(*sys.argv[1:])
