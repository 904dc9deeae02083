"""Lends the caller whole banks of large observations, which spares a copy."""

import mmap
import threading
import weakref

import numpy as np

from vecenv.shm.buffers import HOME, Buffers
from vecenv.system.files import make_private
from vecenv.system.processes import at_fork

_lenders: "weakref.WeakSet[Loans]" = weakref.WeakSet()
_forking = threading.local()


class Loans:
    """Workers write to a lent bank again only once every view of it has been dropped.

    While the caller holds them all, results go to the home bank and are copied.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._memory, self._banks = buffers.dense.memory, buffers.banks
        self._views: dict[int, weakref.ref | None] = dict.fromkeys(range(1, len(buffers.banks)))
        if buffers.dense.name:  # Private memory is a fork's own already.
            _lenders.add(self)

    def free_bank(self) -> int:
        for bank, root in self._views.items():
            if root is None or root() is None:
                return bank
        return HOME

    def lend(self, bank: int) -> list[np.ndarray]:
        # Every view that NumPy makes of these arrays keeps `root` alive.
        root = np.frombuffer(self._memory.data, np.uint8)
        self._views[bank] = weakref.ref(root)
        ndarray = np.ndarray
        return [ndarray(shape, dtype, root, offset) for offset, shape, dtype in self._banks[bank]]

    def copy_lent_pages(self) -> list[tuple[np.ndarray, bytes]]:
        """The pages of each bank that is on loan, and what they hold now."""
        copies = []
        for bank, root in self._views.items():
            if root is not None and root() is not None:
                first, last = self._banks[bank][0], self._banks[bank][-1]
                start = first.offset - first.offset % mmap.PAGESIZE
                pages = self._memory[start : last.offset + last.shape[0] * last.row_bytes]
                copies.append((pages, pages.tobytes()))
        return copies


# A fork has views that we cannot count, so it gets a copy in place of each lent bank. That is made
# beforehand: by the time that the fork runs, the parent may have stepped again.
def _before_fork() -> None:
    _forking.copies = [copy for loans in list(_lenders) for copy in loans.copy_lent_pages()]


def _in_parent() -> None:
    _forking.copies = []


def _in_child() -> None:
    _lenders.clear()
    for pages, contents in vars(_forking).pop("copies", ()):
        make_private(pages.ctypes.data, contents)


at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
