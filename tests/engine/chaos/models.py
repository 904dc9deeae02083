"""What one env may return next, from what it returned last and the action that it got."""

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from tests.engine.chaos.envs import journal
from tests.support.faults import Probe, ends, following, observation_of


class Model:
    """An end that was lost shows as a wrong step, and one that came twice as a wrong start."""

    def __init__(self, name, mode, counts):
        self.name, self.mode, self.counts = name, mode, counts
        self.seed = self.action = None
        self.gain, self.ended, self.steps = 1.0, False, 0

    def check(self, observation, reward, terminated, truncated, info):
        self.counts["transitions"] += 1
        restarted = info.get("restarted", False)
        if self.action is None or self.ended:
            assert (reward, terminated, truncated) == (0, False, False)
            assert "action" not in info
            self._begin(observation, restarted)
            return
        over = terminated or truncated
        last, last_info = observation, info
        if over and self.mode == "SameStep":
            last, last_info = info["final_obs"], info.get("final_info", {})
        if truncated:
            assert (reward, terminated, restarted) == (0, False, True)
            assert not self.really_ended(), "a restart took the place of an episode's end"
            self.counts["episodes lost"] += 1
        else:
            assert self.action < 100, "a fatal action was survived"
            assert not restarted or (over and self.mode == "SameStep")
            self.steps += 1
            self.follow(last, reward, terminated, last_info)
            self.counts["episodes ended"] += bool(terminated)
        self.compare(last)
        self.ended = over
        if over and self.mode == "SameStep":
            self._begin(observation, restarted)

    def _begin(self, observation, restarted):
        self.steps, self.ended = 0, False
        self.start(observation, None if restarted else self.seed)
        self.seed = None
        self.compare(observation)

    def really_ended(self):
        return False


class ProbeModel(Model):
    def start(self, observation, seed):
        self.state = int(observation["numbers"][0])
        assert seed is None or self.state == Probe().reset(seed=seed)[0][0]

    def follow(self, observation, reward, terminated, info):
        self.state = following(self.state, self.action)
        assert reward == self.gain * (1 + self.state % 7)
        assert (terminated, info["action"]) == (ends(self.state), self.action)

    def compare(self, observation):
        expected = observation_of(self.name, self.state, self.steps)
        assert np.array_equal(observation["numbers"], expected), (observation, expected)
        assert int(observation["echo"]) == self.state

    def really_ended(self):
        state = following(self.state, self.action)
        return journal()[state % len(journal())] == state


class HostedModel(ProbeModel):
    """The hosted class steps and resets as a whole, so a fault loses all of that step, and the
    episode after a lost one may begin one step in, and so be over already."""

    was_lost = False

    def check(self, observation, reward, terminated, truncated, info):
        late = self.was_lost and self.ended and self.action is not None
        self.was_lost = truncated
        if late and observation["numbers"][2] == 1:
            self.counts["transitions"] += 1
            self.start(observation, None)
            assert (reward, terminated, truncated) == (0, ends(self.state), False)
            self.steps, self.ended = 1, terminated
            self.compare(observation)
        else:
            super().check(observation, reward, terminated, truncated, info)

    def really_ended(self):
        return False


class CartPoleModel(Model):
    """Gymnasium's own class is the oracle. It starts each step from a rounded state."""

    oracle = CartPoleEnv()

    def start(self, observation, seed):
        self.last = observation.copy()
        assert np.abs(observation).max() <= 0.05
        assert seed is None or np.array_equal(observation, self.oracle.reset(seed=seed)[0])

    def follow(self, observation, reward, terminated, info):
        oracle = self.oracle
        oracle.state, oracle.steps_beyond_terminated = self.last.astype(float), None
        expected, *outcome, _, _ = oracle.step(self.action % 2)
        assert np.allclose(observation, expected, 0, 1e-5), (observation, expected)
        on_the_edge = abs(abs(observation[2]) - oracle.theta_threshold_radians) < 1e-6
        assert [reward, terminated] == outcome or on_the_edge
        self.last = observation.copy()

    def compare(self, observation):
        assert np.array_equal(observation, self.last)
