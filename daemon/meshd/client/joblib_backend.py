"""A joblib backend on a fleet's executor. Only `Client.joblib_backend` imports this, and so joblib."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib import parallel

from meshd.client.executor import Executor


class MeshdBackend(parallel.AutoBatchingMixin, parallel.ParallelBackendBase):  # type: ignore[misc]
    """Each `Parallel` that uses it gets an executor, and so a job, of its own."""

    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self, new_executor: Callable[[int | None], Executor], count_slots: Callable[[], int]
    ) -> None:
        super().__init__(nesting_level=0)
        self._new_executor = new_executor
        self._count_slots = count_slots
        self._pool: Executor | None = None
        self._limit: int | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # With one, joblib would run everything in the caller.
        return max(2, self._count_slots() + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = -1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        workers = self.effective_n_jobs(n_jobs)
        self._limit = None if n_jobs in (None, -1) else workers
        if workers > 1 and self._pool is None:
            self._pool = self._new_executor(self._limit)
        return workers

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None
    ) -> Future[Any]:
        self._pool = self._pool or self._new_executor(self._limit)
        future = self._pool.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    # Its name before joblib 1.5.
    apply_async = submit

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        executor, self._pool = self._pool, None
        if executor:
            executor.shutdown(wait=False)
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        executor, self._pool = self._pool, None
        if executor:
            executor.terminate_workers()
        if executor and ensure_ready:
            self._pool = self._new_executor(self._limit)
