"""Starting and ending a Python process sooner, by collecting its garbage less often.

python -m expbench.system.startup MODULE ARGUMENTS...
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_PER_COLLECTION = 200_000


def collect_rarely() -> None:
    """Importing torch takes a fifth less time, and exiting half a second less."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For the Python API, which must leave its caller's settings as they were."""
    thresholds = gc.get_threshold()
    if 0 < thresholds[0] < _ALLOCATIONS_PER_COLLECTION:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


if __name__ == "__main__":
    import runpy

    collect_rarely()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
