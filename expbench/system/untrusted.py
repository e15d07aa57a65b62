"""Reading files that anyone may have written, in processes with limits."""

import gc
import multiprocessing
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from expbench.system.pickles import Unreadable

Content = TypeVar("Content")

# What reading a file may cost: a fixed amount, and more for each of its bytes.
_MEMORY_BYTES, _MEMORY_PER_BYTE = 512 << 20, 50
_CPU_S, _CPU_S_PER_BYTE = 10.0, 1e-6


def read_each(
    read: Callable[[Path], Content], files: Sequence[Path], workers: int = 1
) -> Iterator[Content | Unreadable]:
    """Yields what `read` returns or raises for each file, in order.

    It runs in other processes, with limits: even without code, a pickle of a few bytes can fill
    the memory, take for ever, or overflow the interpreter's stack.
    """
    done, is_alone = 0, False
    while done < len(files):
        batch = files[done : done + 1] if is_alone else files[done:]
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(min(workers, len(batch)), context, _start_worker)
        try:
            for content in pool.map(_read_within_limits, [read] * len(batch), batch):
                done += 1
                yield content
            is_alone = False
        except BrokenProcessPool:  # any file in progress may be the cause, so try the first alone
            if is_alone:
                done += 1
                yield Unreadable("is damaged: reading it crashed or took too long")
            is_alone = not is_alone
        finally:
            pool.shutdown(cancel_futures=True)


def set_limits(size: int) -> None:
    """For a file of that size. Under `read_each`, call it again with a decompressed size."""
    limit = psutil.Process().memory_info().vms + _MEMORY_BYTES + _MEMORY_PER_BYTE * size
    with suppress(ValueError):  # the hard limit is lower, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.setitimer(signal.ITIMER_PROF, _CPU_S + _CPU_S_PER_BYTE * size)  # ends the process


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.disable()  # scanning the containers would take longer than reading them


def _read_within_limits(read: Callable[[Path], Content], file: Path) -> Content | Unreadable:
    try:
        set_limits(file.stat().st_size)
        return read(file)
    except Unreadable as error:
        return error
    except MemoryError:
        return Unreadable("is damaged: it takes far more memory than a file of its size should")
    except OSError as error:
        return Unreadable(f"cannot be read ({error.strerror})")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
