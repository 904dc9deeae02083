"""A pytest plugin for Windows: which tests run there, and which of those CI runs.

Each worker takes seconds to start under Wine, so these are one of each kind. The rest of the suite
also has tests that need a fork, a signal or a simulator.
"""

import re

import pytest

from vecenv.engine.options import Options

# By file, patterns for the names of its tests.
SHORT = {
    "windows/test_windows": """equal|main_guard|refused|pinned|a_restart|was_killed|ctrl_c
        |one_wait|append""",
    "engine/test_hangs": r"where_it_is_stuck.vector-step-hang",
}
THE_REST = {
    "windows/test_windows": ".",
    "test_vector": """runs_once|other_arguments|calls_return|use_after_close
        |timed_out|after_a_timeout|an_env_that_raised|partial_reset""",
    "test_pool": """large_batches.*255|in_rotation.1|no_ready_env|which_they_finished|stalled_worker
        |plain_loop.True|never_change|change_of_dtype|second_send|pile_up|an_env_that_raised""",
    "engine/test_crashes": r"""the_cause.vector-(segfault|sys.exit-step|os._exit-step)
        |the_cause.pool-segfault-step|within_a_second.*vector|(two_errors|bad_call|not_retried).*vector""",
    "engine/test_hangs": "stuck.pool-reset|gets_its_time|given_longer|failure_in_close.*vector",
    "engine/test_restarts": """no_fault.(vector-segfault|pool-hang-NextStep)|new_seed.vector
        |half_written.pool|replaced_in_turn.vector-segfault""",
    "fronts/test_resuming": "due_autoreset|with_results_in_flight",
    "shm/test_lending": "recycled|even_after_close",
    "shm/test_observations": "beside_an_image.*SameStep",
    "cli/test_bench": "json_holds",
    "tools/test_check": "exits_with_0",
    "tools/test_tune": "command_uses_the_policy",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "short: CI runs it on Windows")


def pytest_ignore_collect(collection_path):
    name = collection_path.as_posix().removesuffix(".py")
    chosen = name.endswith(tuple(f"tests/{file}" for file in SHORT | THE_REST))
    return True if collection_path.is_file() and not chosen else None


def _is_in(selection, item):
    file, _, name = item.nodeid.removeprefix("tests/").partition(".py::")
    return file in selection and re.search(selection[file], name, re.VERBOSE)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _is_in(SHORT, item) or _is_in(THE_REST, item)]
    for item in items:
        if _is_in(SHORT, item):
            item.add_marker("short")


@pytest.fixture(autouse=True)
def fresh_workers(monkeypatch):
    """These tests ask for forked workers only because those start sooner."""
    check = Options.__post_init__

    def without_a_fork(options):
        if options.context == "fork":
            options.context = None
        check(options)

    monkeypatch.setattr(Options, "__post_init__", without_a_fork)
