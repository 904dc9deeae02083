"""Gives a fresh worker the Gymnasium registrations that the parent had."""

from __future__ import annotations

import pickle
import warnings
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id

from vecenv.errors import VecEnvError
from vecenv.mirror.store import Registrations


def install(registrations: Registrations) -> None:
    # A simulator's package registers its ids again when an env imports it.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    for env_id, pickled in registrations.items():
        spec = object.__new__(_LazySpec)
        namespace, name, version = parse_env_id(env_id)
        vars(spec).update(
            id=env_id, namespace=namespace, name=name, version=version, _pickled=pickled
        )
        gymnasium.registry[env_id] = spec


class _LazySpec(EnvSpec):
    """Becomes the real spec on first use, so that an unused one imports nothing."""

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name in ("id", "namespace", "name", "version"):
            return state[name]
        if "_pickled" not in state:
            return object.__getattribute__(self, name)
        pickled = state["_pickled"]
        if isinstance(pickled, str):
            raise VecEnvError(
                f"The registration of {state['id']} cannot be pickled ({pickled}), so it did not "
                'reach this worker. Register it inside the factory, or pass context="fork".'
            )
        spec = pickle.loads(pickled)
        state.pop("_pickled", None)
        state.update(vars(spec))
        object.__setattr__(self, "__class__", type(spec))
        return getattr(self, name)
