"""Open objects that each worker can open again for itself: files, databases, thread pools."""

import io
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def can_reopen(value: object) -> bool:
    """Whether a value is a file open for reading, an sqlite connection or a thread pool."""
    if type(value) is io.BufferedReader:
        return not value.closed and isinstance(value.name, str) and os.path.isfile(value.name)
    database = getattr(sys.modules.get("sqlite3"), "Connection", None)
    return type(value) in (database, ThreadPoolExecutor)


def identify(value: Any) -> object:
    """What is open, and how far it has been read or changed."""
    if type(value) is io.BufferedReader:
        return os.path.abspath(value.name), value.tell()
    if type(value) is ThreadPoolExecutor:
        return value._max_workers
    return _files_of(value), value.total_changes


def reduce(value: Any) -> tuple:
    """How to pickle an object that `can_reopen`, so that a worker opens its like."""
    if type(value) is io.BufferedReader:
        if not os.path.samestat(os.stat(value.name), os.fstat(value.fileno())):
            raise pickle.PicklingError(f"{value.name} is no longer the file that was opened")
        return _file, identify(value)
    if type(value) is ThreadPoolExecutor:
        start = getattr(value, "_initializer", None), getattr(value, "_initargs", ())
        return ThreadPoolExecutor, (value._max_workers, "", *start)
    files = _files_of(value)
    if len(files) > 1 or (files["main"] and value.in_transaction):
        raise pickle.PicklingError(
            "an sqlite connection has uncommitted changes, or temporary or attached tables"
        )
    rows, value.row_factory = value.row_factory, None  # The dump reads rows as tuples.
    try:
        dump = "" if files["main"] else "\n".join(value.iterdump())
    finally:
        value.row_factory = rows
    return _database, (files["main"], dump, value.isolation_level, rows)


def _files_of(connection: Any) -> dict[str, str]:
    """By name, the file of each of a connection's databases, or "" for one in memory."""
    cursor = connection.cursor()
    cursor.row_factory = None
    return {name: file for _, name, file in cursor.execute("pragma database_list")}


def _file(path: str, position: int) -> io.BufferedReader:
    file = open(path, "rb")  # noqa: SIM115
    file.seek(position)
    return file


def _database(path: str, dump: str, isolation_level: Any, rows: Any) -> object:
    import sqlite3

    connection = sqlite3.connect(path or ":memory:", check_same_thread=False)
    connection.executescript(dump)
    connection.isolation_level, connection.row_factory = isolation_level, rows
    return connection
