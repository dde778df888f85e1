"""An executor on local processes, which divide the cores and share any GPU."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from threading import Thread

from changebridge.errors import InputError, InsufficientMemoryError
from changebridge.utils.executors import THREAD_COUNT_VARIABLES, get_cpu_count, map_ordered

MAX_DEFAULT_PROCESSES = 16
# A process holds PyTorch, a CUDA context, and its own cache of decoded pairs.
HOST_BYTES_PER_PROCESS = 4 * 2**30
MAX_PENDING_JOBS_PER_PROCESS = 4

logger = logging.getLogger(__name__)


def get_default_process_count() -> int:
    """Return one process for each core, limited by the host's memory and by `MAX_DEFAULT_PROCESSES`."""
    process_count = min(get_cpu_count(), MAX_DEFAULT_PROCESSES)
    if hasattr(os, "sysconf"):
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        process_count = min(process_count, memory_bytes // HOST_BYTES_PER_PROCESS)
    return max(process_count, 1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _initialize_process(core_count: int) -> None:
    os.environ |= dict.fromkeys(THREAD_COUNT_VARIABLES, str(core_count))
    # On Ctrl-C, the parent stops its processes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_exit_with_parent, daemon=True).start()


def _map_on_pool[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str, process_count: int
) -> Iterator[Result]:
    core_count = max(get_cpu_count() // process_count, 1)
    # A forked process cannot use CUDA after its parent has.
    pool = ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"), _initialize_process, (core_count,))
    try:
        max_pending = MAX_PENDING_JOBS_PER_PROCESS * process_count
        yield from map_ordered(lambda item: pool.submit(function, item), items, description, max_pending)
    except BaseException:
        pool.kill_workers()
        raise
    # Killed processes would leak their semaphores, which Python reports as a warning.
    pool.shutdown()


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str, workers: int | None = None
) -> Iterator[Result]:
    """An `Executor` on spawned processes. A script that uses it needs an `if __name__ == "__main__"` guard.

    If a job runs out of memory or its process is killed, the remaining jobs run again on half as many processes.

    Args:
        function: A picklable function that is safe to interrupt and to call again.
        items: Its picklable arguments.
        description: The label of the progress bar.
        workers: The number of processes. By default, `get_default_process_count()`.

    Raises:
        InputError: `function` raised it, or a job fails for either reason on a single process.
    """
    process_count = min(workers or get_default_process_count(), len(items))
    completed_count = 0
    while completed_count < len(items):
        try:
            for result in _map_on_pool(function, items[completed_count:], description, process_count):
                completed_count += 1
                yield result
        except (InsufficientMemoryError, BrokenExecutor) as error:
            cause = "a process was killed" if isinstance(error, BrokenExecutor) else "a process ran out of memory"
            if process_count == 1:
                if isinstance(error, BrokenExecutor):
                    raise InputError(f"{description}: {cause}, possibly for lack of memory") from None
                raise
            process_count //= 2
            logger.warning(f"{description}: {cause}; continuing with a process count of {process_count}")
