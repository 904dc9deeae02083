"""Pickles what is sent to envs that are running, which can only be given copies.

To stay shared, an object would have to be kept alive until the envs are closed.
"""

import io
import multiprocessing.connection
import pickle
import warnings
from typing import Any

from vecenv import pickling
from vecenv.arrays import is_storage, untyped


def dumps(value: object) -> bytes:
    """`pickling.dumps`, with a warning or an error where Gymnasium would have shared an object."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Pickler(pickling.Pickler):
    def reducer_override(self, value: object) -> Any:
        if type(value) is multiprocessing.connection.Connection:
            raise pickle.PicklingError("a Connection reaches an env only through its factory")
        if is_storage(value) and untyped(value).device.type == "cpu" and untyped(value).is_shared():
            warnings.warn(
                "The envs get a copy of this shared tensor, and won't see later writes to it. To "
                "share it, have the factory capture it; to send a copy, pass tensor.clone().",
                stacklevel=1,
            )
        return super().reducer_override(value)
