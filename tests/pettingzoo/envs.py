"""An env whose agents come and go, and a plain loop to compare with."""

from copy import deepcopy

import numpy as np
from gymnasium import spaces

from tests.support.faults import FAULTS


class Party:
    """Each agent stays for the steps in its (first, last). It has the API of a parallel env.

    The agents' spaces differ unless `alike`. Actions from 100 up are faults.
    """

    metadata = {"name": "party_v0"}  # noqa: RUF012
    render_mode = None

    def __init__(self, stays=((0, 2), (1, 4), (0, 4)), alike=False):
        self.stays = {f"guest_{k}": stay for k, stay in enumerate(stays)}
        self.possible_agents, self.alike, self.gain = list(self.stays), alike, 1.0

    def observation_space(self, agent):
        box = spaces.Box(-9, 9, (2,), np.float64)
        return (
            box if self.alike or agent != "guest_1" else spaces.Dict(at=box, n=spaces.Discrete(9))
        )

    def action_space(self, agent):
        return spaces.Discrete(5) if self.alike or agent != "guest_2" else spaces.Box(0, 1)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.time = 0
        self.agents = [agent for agent, (first, _) in self.stays.items() if first == 0]
        return {agent: self._observe(agent) for agent in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        for action in actions.values():
            if np.max(action) >= 100:
                FAULTS[list(FAULTS)[int(action) - 100]]()
        self.time += 1
        here = [agent for agent, (first, last) in self.stays.items() if first <= self.time <= last]
        leaving = {agent: self.stays[agent][1] == self.time for agent in here}
        self.agents = [agent for agent in here if not leaving[agent]]
        return (
            {agent: self._observe(agent) for agent in here},
            {agent: self.gain * (1 + float(np.sum(actions.get(agent, 0)))) for agent in here},
            {agent: leaving[agent] and self.time % 2 == 0 for agent in here},
            {agent: leaving[agent] and self.time % 2 == 1 for agent in here},
            {agent: {"time": self.time} if leaving[agent] else {} for agent in here},
        )

    def _observe(self, agent):
        at = self.np_random.uniform(-1, 1, 2)
        return at if self.alike or agent != "guest_1" else {"at": at, "n": np.int64(self.time)}

    def state(self):
        return np.array([self.time, len(self.agents)])

    def close(self):
        pass


class Lingering(Party):
    """Its agents stay in `agents` when they are done, and say so again if `repeats`."""

    def __init__(self, stays, repeats):
        super().__init__(stays, alike=True)
        self.repeats = repeats

    def step(self, actions):
        self.agents = [agent for agent in self.agents if self.stays[agent][1] > self.time]
        gone = [agent for agent in self.possible_agents if agent not in self.agents]
        results = super().step({agent: actions[agent] for agent in self.agents})
        results[2].update(dict.fromkeys(gone * self.repeats, True))
        self.agents = list(self.possible_agents)
        return results


class Loop:
    """One env under an autoreset mode. `step` gives PettingZoo's five dicts, and any ending."""

    def __init__(self, env, mode):
        self.env, self.mode = env, mode

    def reset(self, seed=None):
        observations, infos = deepcopy(self.env.reset(seed=seed))
        return observations, {}, {}, {}, infos, None

    def step(self, actions):
        if not self.env.agents:
            return self.reset()
        result = deepcopy(self.env.step({agent: actions[agent] for agent in self.env.agents}))
        if self.env.agents or self.mode != "SameStep":
            return *result, None
        observations, *_, infos, _ = self.reset()
        return observations, *result[1:4], infos, (result[0], result[4])
