"""PettingZoo's parallel envs, vectorised. docs/multi-agent.md is the manual."""

from vecenv.pettingzoo.parallel import ParallelVectorEnv
from vecenv.pettingzoo.rows import AgentPool, AgentVectorEnv

__all__ = ["AgentPool", "AgentVectorEnv", "ParallelVectorEnv"]
