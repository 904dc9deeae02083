"""EnvPool's API and task ids: `import vecenv.envpool as envpool`."""

from vecenv.envpool.tasks import list_all_envs

__all__ = ["list_all_envs"]
