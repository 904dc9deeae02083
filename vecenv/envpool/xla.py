"""`xla()`: a pool's methods as JAX's callbacks."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from vecenv.envpool.spec import unpack_action

_DIRECT_CALLS = "reset async_reset send recv step render state_dict load_state_dict close"


def xla_functions(pool: Any, no_rows: Any, rows: int) -> tuple[Any, Callable, Callable, Callable]:
    """What `pool.xla()` returns. `no_rows` is an empty batch, and `rows` the batch size.

    JAX's ordered effects keep the calls in order, so the handle is only passed on.
    """
    callbacks = _Callbacks(pool, no_rows, rows)
    for name in _DIRECT_CALLS.split():
        setattr(pool, name, types.MethodType(_after_callbacks(getattr(type(pool), name)), pool))
    return np.zeros(8, np.uint8), callbacks.recv, callbacks.send, callbacks.step


def _after_callbacks(method: Callable) -> Callable:
    """Make a pool's method wait for the callbacks that a jitted function has yet to run."""

    @functools.wraps(method)
    def wait_and_call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # That function's results raise it.
            jax.effects_barrier()
        return method(*args, **kwargs)

    return wait_and_call


class _Callbacks:
    def __init__(self, pool: Any, no_rows: Any, rows: int) -> None:
        space = pool.spec.action_space
        if space.shape is None:
            raise TypeError(f"xla() needs an action that is one array; found the space {space}.")
        self._pool, self._rows, self._action_shape = pool, rows, (rows, *space.shape)
        self._pool_send = functools.partial(type(pool).send, pool)
        self._pool_recv = functools.partial(type(pool).recv, pool)
        leaves, self._structure = jax.tree.flatten(no_rows)
        self._forms = [
            jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype))
            for leaf in leaves
        ]
        self._info_keys = list(no_rows[-1]) if isinstance(no_rows[-1], dict) else None

    def send(self, handle: Any, action: Any, env_id: Any = None) -> Any:
        io_callback(self._send, None, *self._arguments(action, env_id), ordered=True)
        return handle

    def recv(self, handle: Any) -> tuple[Any, Any]:
        leaves = io_callback(self._recv, self._forms, ordered=True)
        return handle, self._structure.unflatten(leaves)

    def step(self, handle: Any, action: Any, env_id: Any = None) -> tuple[Any, Any]:
        arguments = self._arguments(action, env_id)
        leaves = io_callback(self._step, self._forms, *arguments, ordered=True)
        return handle, self._structure.unflatten(leaves)

    def _arguments(self, action: Any, env_id: Any) -> list[Any]:
        """Check a callback's arguments while tracing, where XLA does not yet wrap errors."""
        if isinstance(action, dict):
            action, env_id = unpack_action(action, env_id)
        action = jnp.asarray(action)
        if action.shape != self._action_shape:
            raise ValueError(
                f"Under xla(), every batch has batch_size={self._rows} envs, so the actions must "
                f"have shape {self._action_shape}; found {action.shape}."
            )
        if env_id is None and self._rows == len(self._pool):
            return [action]
        if env_id is None or (env_id := jnp.asarray(env_id)).shape != (self._rows,):
            raise ValueError(f"env_id must name the batch's {self._rows} envs; found {env_id}.")
        return [action, env_id]

    def _send(self, *arguments: Any) -> None:
        self._pool_send(*map(np.asarray, arguments))

    def _recv(self) -> list[np.ndarray]:
        results = self._pool_recv()
        if self._info_keys is not None:  # An id that EnvPool lacks has infos of no fixed form.
            results = (*results[:-1], {key: results[-1][key] for key in self._info_keys})
        return self._structure.flatten_up_to(results)

    def _step(self, *arguments: Any) -> list[np.ndarray]:
        self._send(*arguments)
        return self._recv()
