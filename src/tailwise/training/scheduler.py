"""Trains several runs concurrently on one device, which a small network leaves mostly idle.

A job is a function that trains one model. Each job has a thread and a CUDA stream, but the
threads are only coroutines: exactly one of them, or the scheduler, runs at any time. A job is
suspended when it calls `run_trainer`. The scheduler then calls the trainers' `train_step` in
round-robin order, and their kernels overlap on the GPU. Trainers own their random state, so every
run has the result that it would have alone.
"""

import gc
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from queue import SimpleQueue
from threading import Thread
from typing import Any

import psutil
import torch

from tailwise.common.progress import SILENT, Progress
from tailwise.training.device import DeviceContext
from tailwise.training.trainer import Trainer

# torch's pool has this many streams. Jobs that wait for a shared snapshot hold one too.
MAX_RESIDENT_JOBS = 32
# A checkpoint blocks the host, and so every run, for as long as dozens of steps do.
_CHECKPOINT_INTERVAL_SECONDS = 30.0
# A new run has captured its graph, and so allocated its memory, by the next admission.
_STEPS_BETWEEN_ADMISSIONS = 4

_current_worker: ContextVar[_Worker | None] = ContextVar("worker", default=None)


def run_trainer(trainer: Trainer, progress: Progress) -> None:
    """`Trainer.fit`, with the steps taken by the scheduler if this is one of its jobs."""
    if worker := _current_worker.get():
        worker.suspend(trainer)
        trainer.finish()
    else:
        trainer.fit(progress)


def is_scheduled() -> bool:
    """Whether the caller is a job of `run_concurrently`."""
    return _current_worker.get() is not None


def configure_cuda_queues() -> None:
    """Give each stream a hardware queue; the default is 8. It has no effect once CUDA is in use."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(MAX_RESIDENT_JOBS))


def run_concurrently[Result](
    jobs: Sequence[Callable[[], Result]],
    device_context: DeviceContext,
    concurrency: int,
    progress: Progress = SILENT,
) -> list[Result]:
    """Return the results of ``jobs``, in order.

    Jobs start in order, while half of the memory that was initially free is still free. A job
    whose first phases another job is training waits for that job's snapshot.

    Args:
        jobs: Each must be safe to call again: one that exhausts the GPU's memory beside others
            is restarted with fewer of them. Any other exception cancels all jobs and propagates.
        device_context: The device that all jobs use, in a single process.
        concurrency: The maximum number of jobs that train at once.
        progress: Receives one task for all jobs.
    """
    scheduler = _Scheduler(jobs, device_context, concurrency)
    with device_context.activate(), progress.task("Training", len(jobs)) as advance:
        try:
            return scheduler.run(advance)
        finally:
            scheduler.cancel()


class _Cancelled(BaseException):
    """Unwinds a job, so that it releases its locks."""


class _Worker:
    """A job's thread. Between calls it is either suspended with a `trainer`, or has ended."""

    def __init__(
        self, index: int, job: Callable[[], Any], context: DeviceContext, stream: Any
    ) -> None:
        self.index, self.stream = index, stream
        self.trainer: Trainer | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self._to_job: SimpleQueue[BaseException | None] = SimpleQueue()
        self._to_scheduler: SimpleQueue[Trainer | None] = SimpleQueue()
        self._thread = Thread(target=self._run, args=(job, context), daemon=True)

    def start(self) -> None:
        self._thread.start()
        self.trainer = self._to_scheduler.get()

    def resume(self, error: BaseException | None) -> None:
        """Let `suspend` return, or raise ``error``, and wait for the job to suspend or end."""
        self.trainer = None
        self._to_job.put(error)
        self.trainer = self._to_scheduler.get()

    def suspend(self, trainer: Trainer) -> None:
        """Called by the job."""
        self._to_scheduler.put(trainer)
        if error := self._to_job.get():
            raise error

    def cancel(self) -> None:
        self._to_job.put(_Cancelled())
        if self._thread.is_alive():
            self._thread.join()

    def _run(self, job: Callable[[], Any], context: DeviceContext) -> None:
        _current_worker.set(self)
        try:
            with context.use_stream(self.stream):
                self.result = job()
        except BaseException as error:
            self.error = error
        finally:
            _current_worker.set(None)
            self._to_scheduler.put(None)


class _Scheduler:
    def __init__(
        self, jobs: Sequence[Callable[[], Any]], context: DeviceContext, concurrency: int
    ) -> None:
        self._jobs, self._context, self._concurrency = jobs, context, concurrency
        self._is_cuda = context.device.type == "cuda"
        self._pending = deque(range(len(jobs)))
        self._results: dict[int, Any] = {}
        # Resident workers are running, or waiting for a snapshot or for a free slot.
        self._resident: list[_Worker] = []
        self._running: dict[_Worker, Trainer] = {}
        self._max_resident = MAX_RESIDENT_JOBS
        self._free_streams: list[torch.cuda.Stream] = []
        self._reserved_bytes = [free // 2 for free in self._get_free_bytes()]

    def run(self, advance: Callable[[float], None]) -> list[Any]:
        reported = 0.0
        while self._pending or self._resident:
            self._start_waiting()
            if self._can_admit():
                self._admit()
                self._start_waiting()
            for _ in range(_STEPS_BETWEEN_ADMISSIONS):
                for worker, trainer in list(self._running.items()):
                    self._call_trainer(worker, trainer.train_step)
            done = len(self._results) + sum(
                trainer.step_index / trainer.step_count for trainer in self._running.values()
            )
            advance(done - reported)
            reported = done
        return [self._results[index] for index in range(len(self._jobs))]

    def cancel(self) -> None:
        for worker in self._resident:
            worker.cancel()

    def _can_admit(self) -> bool:
        if not self._pending or not self._resident:
            return bool(self._pending)
        if len(self._running) >= self._concurrency or len(self._resident) >= self._max_resident:
            return False
        pairs = zip(self._get_free_bytes(), self._reserved_bytes, strict=True)
        return all(free >= reserved for free, reserved in pairs)

    def _get_free_bytes(self) -> list[int]:
        device = [torch.cuda.mem_get_info(self._context.device)[0]] if self._is_cuda else []
        return [psutil.virtual_memory().available, *device]

    def _admit(self) -> None:
        if self._is_cuda and not self._free_streams:
            self._free_streams.append(torch.cuda.Stream(self._context.device))
        index, stream = self._pending.popleft(), self._free_streams.pop() if self._is_cuda else None
        worker = _Worker(index, self._jobs[index], self._context, stream)
        self._resident.append(worker)
        worker.start()
        self._collect(worker)

    def _start_waiting(self) -> None:
        for worker in list(self._resident):
            trainer = worker.trainer
            if worker in self._running or trainer is None:
                continue
            if len(self._running) >= self._concurrency:
                return
            if any(_is_waiting_for(trainer, other) for other in self._running.values()):
                continue
            trainer.checkpoint_interval = _CHECKPOINT_INTERVAL_SECONDS
            self._running[worker] = trainer
            self._call_trainer(worker, trainer.resume)

    def _call_trainer(self, worker: _Worker, method: Callable[[], object]) -> None:
        """Call ``method``. After the last step or an error, the job continues in its thread."""
        error = None
        try:
            method()
            if self._running[worker].has_next_step:
                return
        except Exception as caught:
            error = caught
        self._running.pop(worker).release_graphs()
        worker.resume(error)
        self._collect(worker)

    def _collect(self, worker: _Worker) -> None:
        """Record the outcome of ``worker``, if its job has ended."""
        if worker.trainer:
            return
        self._resident.remove(worker)
        if worker.error is None:
            self._results[worker.index] = worker.result
        elif _is_out_of_memory(worker.error) and self._resident:
            self._max_resident = min(len(self._resident), self._max_resident)
            self._pending.appendleft(worker.index)
            worker.error = None
        else:
            raise worker.error
        if self._is_cuda:
            self._free_streams.append(worker.stream)
            if self._pending:  # cached blocks would count as used memory
                gc.collect()
                torch.cuda.empty_cache()


def _is_waiting_for(trainer: Trainer, other: Trainer) -> bool:
    """Whether ``other`` has yet to save a snapshot that would let ``trainer`` skip steps."""
    if not (trainer.shared and other.shared):
        return False
    segment_index = max(len(trainer.state.history), len(other.state.history))
    return other.shared.has_common_fork(trainer.shared, segment_index)


def _is_out_of_memory(error: BaseException | None) -> bool:
    while error and not isinstance(error, torch.OutOfMemoryError):
        error = error.__cause__ or error.__context__
    return error is not None
