"""What is done when workers turn out to have been started in a way that fails their envs."""

import dataclasses
import logging
import re

from vecenv.errors import VecEnvError

logger = logging.getLogger("vecenv")

PASS_SPAWN = (
    "The worker is a fork of your script, and lacks that script's threads and its hold on the GPU. "
    'Pass context="spawn" to start workers fresh.'
)
# How CUDA, autograd, JAX and others word their refusals to run in a fork.
_REFUSES_A_FORK = re.compile(
    r"\bfork(ed (sub|child )?process|\(\)|-based|[ -]safe)|cudaErrorInitializationError"
    r"|CUDA_ERROR_NOT_INITIALIZED|CUDA.*initialization (error|failed)"
)


class StartAgain(VecEnvError):
    """Ends a `Trial`'s present workers. The message is the reason."""


class StartFresh(StartAgain):
    """The envs cannot run in forks."""


class StartOnePerEnv(StartAgain):
    """The envs cannot share processes."""


def is_refusal_of_a_fork(message: str) -> bool:
    return bool(_REFUSES_A_FORK.search(message))


@dataclasses.dataclass
class Remedies:
    """Those that are still open. Each method raises `StartAgain`, or returns if it is too late."""

    fresh: bool = False
    """Whether forked workers may be replaced by fresh ones."""
    one_per_env: bool = False
    """Whether each env may yet be given a process."""
    on_suspicion: bool = False
    """Whether so many processes can be had that they are worth trying without a firm sign."""
    _warned: bool = False

    def fork_failed(self, reason: str) -> None:
        if self.fresh:
            raise StartFresh(reason)

    def suspect_sharing(self, reason: str) -> None:
        if self.one_per_env and self.on_suspicion:
            raise StartOnePerEnv(reason)

    def found_shared_state(self, reason: str) -> None:
        if self.one_per_env:
            raise StartOnePerEnv(reason)
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s. That showed only after the run had begun, with several envs in each process, "
                "so they may have affected each other. Pass num_workers equal to the number of "
                "envs, or any other num_workers if this is harmless.",
                reason,
            )

    def close(self) -> None:
        self.fresh = self.one_per_env = False
