"""This is here because only this folder's environment has JAX."""

import pytest

from tests.mirror.programs import run

pytest.importorskip("jax")


def test_envs_run_jax_after_the_script_has():
    out, _ = run("""
        import jax, jax.numpy as jnp
        from kit import Base, Default

        class Mine(Base):
            def work(self):
                return int(jax.jit(jnp.sum)(jnp.ones(5)))

        print(Mine().work())
        with Default([Mine]) as envs:
            print(envs.call("work"), envs.workers[0].start_reason)
    """)
    assert out == "5\n(5,) the script has started JAX\n"
