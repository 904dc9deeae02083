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
    """Tells a `Trial` to replace its workers. The message is the reason."""


class StartFresh(StartAgain):
    """The envs cannot run in forks."""


class StartOnePerEnv(StartAgain):
    """The envs cannot share processes."""


def is_refusal_of_a_fork(message: str) -> bool:
    """Whether an error's message says that a library cannot run in a forked process."""
    return bool(_REFUSES_A_FORK.search(message))


@dataclasses.dataclass
class Remedies:
    """The ways in which a `Trial` may still start again.

    Each method reports a finding. It raises `StartAgain` if the remedy is still open.
    """

    fresh: bool = False
    """Whether forked workers may be replaced by fresh ones."""
    one_per_env: bool = False
    """Whether each env may yet be given a process."""
    on_suspicion: bool = False
    """Whether a process per env is affordable, and so worth trying without a firm sign."""
    _warned: bool = False

    def fork_failed(self, reason: str) -> None:
        """A forked worker has deadlocked, or a library has refused to run in it."""
        if self.fresh:
            raise StartFresh(reason)

    def suspect_sharing(self, reason: str) -> None:
        """An env has failed or waited in a way that sharing its process might explain."""
        if self.one_per_env and self.on_suspicion:
            raise StartOnePerEnv(reason)

    def found_shared_state(self, reason: str) -> None:
        """An env keeps state in its process. If it is too late to act, this warns once."""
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
        """Rule out all remedies, since the caller is about to get a result."""
        self.fresh = self.one_per_env = False
