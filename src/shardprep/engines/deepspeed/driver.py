"""Starts CUDA on a thread, through the driver's own library, which needs no torch."""

import ctypes
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from shardprep.base.launch import local_rank


@contextmanager
def likely_context() -> Iterator[None]:
    """Holds the context of the local rank's GPU. It goes after the block, unless torch uses it."""
    torch, driver = sys.modules.get("torch"), None
    if os.environ.get("DS_ACCELERATOR", "cuda") == "cuda" and not (torch and _has_chosen(torch)):
        driver = _driver()
    if driver is None:
        yield
        return
    with ThreadPoolExecutor(1) as thread:
        retained = thread.submit(_retain, driver, local_rank())
        try:
            yield
        finally:
            if (device := retained.result()) is not None:
                driver.cuDevicePrimaryCtxRelease_v2(device)


def _has_chosen(torch: Any) -> bool:
    return bool(torch.cuda.is_initialized() or not torch.version.cuda)


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _retain(driver: ctypes.CDLL, index: int) -> ctypes.c_int | None:
    """Each call returns 0 if it works. If one doesn't, torch will say why."""
    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.byref(count))
        or driver.cuDeviceGet(ctypes.byref(device), index % max(1, count.value))
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    return None if failed else device
