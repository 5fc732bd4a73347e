"""DeepSpeed collects garbage after each file, which stalls the copying threads for 0.3 s."""

import gc
import sys
import weakref
from collections.abc import Callable


def skip_deepspeeds_collections(owner: object) -> Callable[[], object]:
    """Until the result is called, or `owner` goes.

    Objects are frozen only while such a collection runs, so none stays frozen if DeepSpeed raises.
    """
    if gc.get_freeze_count() >= 10_000:  # the script has frozen its own, which we would thaw
        return lambda: None

    def around_collection(phase: str, info: dict[str, int]) -> None:
        caller = sys._getframe().f_back
        module = caller.f_globals.get("__name__", "") if caller else ""
        if info["generation"] == 2 and module.startswith("deepspeed."):
            (gc.freeze if phase == "start" else gc.unfreeze)()

    gc.callbacks.append(around_collection)
    return weakref.finalize(owner, gc.callbacks.remove, around_collection)
