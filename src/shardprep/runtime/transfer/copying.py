"""The fastest copy between byte arrays that this installation has. Both release the GIL."""

from collections.abc import Callable

import numpy as np

from shardprep.base.dtypes import Array

copy_bytes: Callable[[Array, Array], None]

try:
    from shardprep.runtime import _streaming
except ImportError:  # installed without a C compiler, or not x86-64 with AVX2
    copy_bytes, BYPASSES_CACHE = np.copyto, False
else:
    copy_bytes, BYPASSES_CACHE = _streaming.copy, True
