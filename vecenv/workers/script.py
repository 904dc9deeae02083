"""What a template holds, and so what each of its forks starts with."""

import importlib
from collections.abc import Callable, Sequence

from vecenv.isolation.captures import CannotCopy, Copies
from vecenv.isolation.user_code import user_modules
from vecenv.workers.threads import limit_threads


class Script:
    """The user's factories. The methods run in the template, once for all the workers."""

    def __init__(self, env_fns: Sequence[Callable]) -> None:
        self.env_fns = env_fns
        self.copies: Copies | None = None
        self.kept_open: object = None
        """A snapshot that the template has taken, and must keep alive."""

    def prepare(self, threads: int) -> None:
        """Limit the threads, and do the imports and searches that each worker needs."""
        limit_threads(threads)
        importlib.import_module("vecenv.workers.loop")
        user_modules()

    def copy_captures(self, strict: bool) -> str | None:
        """Make `copies`. Returns None, or the reason why `strict` rules that out."""
        try:
            self.copies = self.copies or Copies(self.env_fns, strict)
        except CannotCopy as sign:
            return str(sign)
        return None
