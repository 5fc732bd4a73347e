"""A short, seeded run of the fuzzer over each format of training checkpoint."""

import pytest

from support.fuzzing import fuzz
from support.training.fuzzed import TRAINING_READERS


@pytest.mark.parametrize("reader", TRAINING_READERS)
def test_fuzzed(reader, runs, tmp_path):
    outcomes = fuzz(reader, tmp_path, range(80), runs(2))
    assert outcomes["accepted"] > 5 and outcomes["refused"] > 20
