"""A plain loop over any vector env, which the PPO example can use in place of a Collector."""

from types import SimpleNamespace

import numpy as np
import torch


class StepLoop:
    """Builds `vector_class(env_fns)`. Returns are those of `RecordEpisodeStatistics`, if any."""

    def __init__(self, vector_class, env_fns, policy, steps, seed):
        envs = vector_class(env_fns, autoreset_mode="SameStep")
        self.envs, self.policy, self.steps, self.close = envs, policy, steps, envs.close
        self.num_envs, self.single_action_space = envs.num_envs, envs.single_action_space
        self.single_observation_space = envs.single_observation_space
        self.latest, _ = envs.reset(seed=seed)

    @torch.inference_mode()
    def collect(self, params):
        observations, rows, extras, finals, returns = [self.latest], [], [], {}, []
        for step in range(self.steps):
            actions, extra = self.policy(params, self.latest)
            actions = actions.numpy()
            self.latest, rewards, terminated, truncated, info = self.envs.step(actions)
            observations.append(self.latest)
            rows.append((actions, rewards, terminated, truncated))
            extras.append(extra)
            if "final_obs" in info:
                for env in np.flatnonzero(info["_final_obs"]):
                    finals[step, env] = info["final_obs"][env]
                    if "episode" in info["final_info"]:
                        returns.append(info["final_info"]["episode"]["r"][env])

        batch = SimpleNamespace(obs=np.array(observations))
        columns = map(np.array, zip(*rows, strict=True))
        batch.actions, batch.rewards, batch.terminated, batch.truncated = columns
        batch.extras = {key: torch.stack([row[key] for row in extras]).numpy() for key in extra}
        batch.episodes = SimpleNamespace(returns=np.array(returns))
        following = batch.obs[1:].copy()
        for index, final in finals.items():
            following[index] = final
        batch.next_obs = lambda: following
        return batch
