"""Training the nets of one fit side by side, on a CPU's cores."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from mlpfit.training import interrupts
from mlpfit.training.feed.placement import Placement, core_share, cores

Result = TypeVar("Result")


class Workers:
    """Threads that take jobs. On anything but one CPU device, the jobs are done in turn."""

    def __init__(self, placement: Placement, most_at_once: int) -> None:
        is_parallel = not placement.accelerated and len(placement.devices) == 1
        self._size = min(cores(), most_at_once) if is_parallel else 1
        self._cores_each = cores() // self._size
        """It is the same for every job, so that all use the same compiled code."""
        self._stop = threading.Event()

    def stop(self) -> None:
        """End the runs in other threads, and begin no more jobs."""
        self._stop.set()

    def run(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """The results of those begun. The first is done in this thread, as it may call the user."""
        results: dict[int, Result] = {}
        waiting, lock = iter(range(1, len(jobs))), threading.Lock()

        def take() -> int | None:
            with lock:
                return None if self._stop.is_set() else next(waiting, None)

        def work(i: int | None) -> None:
            core_share.set(self._cores_each)
            try:
                while i is not None:
                    results[i] = jobs[i]()
                    i = take()
            except BaseException:
                self.stop()
                raise

        def help_out() -> None:
            interrupts.stop_request.set(self._stop)
            work(take())

        with ThreadPoolExecutor(self._size, "mlpfit") as pool:
            try:
                helpers = [pool.submit(help_out) for _ in range(min(self._size, len(jobs)) - 1)]
                copy_context().run(work, 0)
                for helper in helpers:
                    helper.result()
            except BaseException:
                self.stop()
                raise
        return [results[i] for i in sorted(results)]
