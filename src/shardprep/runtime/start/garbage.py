"""Imports make a million objects that live on, and the collector would visit each many times."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collections() -> Iterator[None]:
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Not if the script has frozen objects of its own, which this would thaw.
            if len(sys.modules) > modules + 100 and gc.get_freeze_count() < 10_000:
                gc.freeze()
                gc.unfreeze()  # into the oldest generation, without a visit
            gc.enable()
