import gymnasium as gym
import pytest

pytest.importorskip("skrl")

from skrl.agents.torch.ppo import PPO
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from skrl.utils.model_instantiators.torch import categorical_model, deterministic_model
from tqdm import tqdm

from tests.trainers.weights import assert_learns_the_same, weights

tqdm.get_lock()  # It lasts until exit, and would look like a leak if a test made it.

STEPS = 96
NETWORK = [{"name": "net", "input": "OBSERVATIONS", "layers": [16], "activations": "tanh"}]


def train_ppo(env):
    set_seed(0)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    models = {
        "policy": categorical_model(**spaces, network=NETWORK, output="ACTIONS"),
        "value": deterministic_model(**spaces, network=NETWORK, output="ONE"),
    }
    for role, model in models.items():
        model.init_state_dict(role=role)
    before = weights(models["policy"])
    memory = RandomMemory(memory_size=STEPS // 3, num_envs=env.num_envs)
    no_files = {"write_interval": 0, "checkpoint_interval": 0}
    settings = {"rollouts": STEPS // 3, "learning_epochs": 2, "experiment": no_files}
    agent = PPO(models=models, memory=memory, cfg=settings, **spaces)
    run = {
        "timesteps": STEPS,
        "headless": True,
        "disable_progressbar": True,
        "close_environment_at_exit": False,
    }
    SequentialTrainer(env=env, agents=agent, cfg=run).train()
    env.close()
    return before, weights(models["policy"]), memory.get_tensor_by_name("terminated").sum()


def test_ppo_learns_the_same_weights_as_on_gymnasium(env_of_the_manual):
    set_seed(0)  # The wrapper takes its seed as it is built.
    theirs = wrap_env(gym.make_vec("CartPole-v1", 4, "sync"))
    assert_learns_the_same(train_ppo, env_of_the_manual("skrl"), theirs)
