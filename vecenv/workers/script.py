"""What a template holds, and so what each of its forks starts with."""

import importlib
from collections.abc import Callable, Sequence

from vecenv.isolation.captures import CannotCopy, Copies
from vecenv.isolation.user_code import user_modules
from vecenv.workers.threads import limit_threads


class Script:
    """Its methods run in the template, so that their work is done once for all workers."""

    def __init__(self, env_fns: Sequence[Callable]) -> None:
        self.env_fns = env_fns
        self.copies: Copies | None = None
        self.kept_open: object = None

    def prepare(self, threads: int) -> None:
        limit_threads(threads)
        importlib.import_module("vecenv.workers.loop")
        user_modules()

    def copy_captures(self, strict: bool) -> str | None:
        """Returns the reason, if `strict` forbids that."""
        try:
            self.copies = self.copies or Copies(self.env_fns, strict)
        except CannotCopy as sign:
            return str(sign)
        return None
