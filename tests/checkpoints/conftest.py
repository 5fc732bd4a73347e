from functools import partial

import pytest

from support.training.runs import shared_root, training_runs


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """`runs(n)` is the folder of the real training runs on n ranks. Tests must not change it."""
    return partial(training_runs, shared_root(tmp_path_factory))
