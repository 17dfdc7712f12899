"""Runs a reader in this process, or ahead of the loop in torch's loader workers."""

import functools
import gc
import logging
import mmap
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from regkit.debug import breakpoints, timing
from regkit.debug.hashing import fingerprint
from regkit.debug.installing import install_builtins
from regkit.engine.data.fetching import Loaded, Reader, fingerprint_of, is_stream, state_of
from regkit.engine.data.forks import unshare_files
from regkit.engine.data.sending import Sender
from regkit.engine.data.watching import Watch
from regkit.kinds import timeline
from regkit.kinds.logged import collecting
from regkit.registry.errors import OUT_OF_FILES, UserError, is_out_of_files, user_traceback
from regkit.registry.files import finder
from regkit.runtime import active, signals, world
from regkit.runtime.seeding import derive
from regkit.runtime.torch_private.dataloader import (
    has_dead_pin_thread,
    hide_worker_info,
    on_one_thread,
    set_worker_info,
    shut_down,
    take_over_workers,
)

START_SECONDS = 20.0
PATIENCE_SECONDS = 60.0
_COMPARED_BATCHES = {8**power for power in range(10)}
"""Which of a dataset's batches from the workers are compared with the rank's own."""


class WorkerError(Exception):
    """Carries the traceback of an exception in a loader worker."""


@dataclass
class _Failure:
    error: Exception
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "_Failure":
        if not isinstance(error, Exception):
            lines = [
                "A loader worker called sys.exit. Raise an exception instead.",
                user_traceback(error),
            ]
            return cls(UserError("\n".join(lines)), "")
        try:
            return cls(pickle.loads(pickle.dumps(error)), user_traceback(error))
        except Exception:
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), user_traceback(error))


def _print_unless_disconnected(kind: type[BaseException], *rest: Any) -> None:
    """Print an exception, unless it only says that the rank died while a batch was sent."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *rest)


def _use_snapshot(snapshot: Any) -> None:
    finder.snapshot = snapshot


class _CodeFirst:
    """Unpickled before the dataset, so that a spawned worker imports the same code."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _use_snapshot, (finder.snapshot,)


class _RoundRobin(IterableDataset[Any]):
    """Workers take the numbers in turn, which is the order in which a DataLoader asks them."""

    def __init__(self, reader: Reader, numbers: range, may_split: bool) -> None:
        self.code = _CodeFirst()
        self.reader, self.numbers, self.may_split = reader, numbers, may_split
        self.run_folder, self.debug = active.folder(), breakpoints.state.keys
        self.when = timeline.now.timeline, timeline.now.step

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        signals.ignore_from_now_on()  # the loop needs its batches until it has stopped
        sys.excepthook = _print_unless_disconnected
        fetcher, numbers = self.reader.fetcher, self.numbers[worker.id :: worker.num_workers]
        if self.may_split:  # numbered by its steps, so that a resume finds the same share
            number = numbers.start % worker.num_workers
            seed = derive(fetcher.base_seed, "worker", number)
            set_worker_info(number, worker.num_workers, seed, fetcher.dataset)
        else:  # a dataset that saw it was in a worker would split itself a second time
            hide_worker_info()
        breakpoints.state.keys, breakpoints.state.is_loader_worker = self.debug, True
        # A forked worker has these already, and a spawned one has not.
        is_timed = self.debug.timing or self.debug.timing_sync
        timer = timing.turned_on(torch.device("cpu"), waits=False) if is_timed else nullcontext()
        with (
            install_builtins(),
            active.within(self.run_folder or Path()),
            timeline.at(*self.when),
            timer,
        ):
            try:
                if start_method() == "fork":
                    unshare_files(fetcher)
                yield from self._read(numbers)
            except (Exception, SystemExit) as error:
                breakpoints.after_failure(error)
                yield _Failure.of(error)

    def _read(self, numbers: range) -> Iterator[Any]:
        reader, sender = self.reader, Sender()
        for number in numbers:
            with collecting() as logged:
                loaded = reader.read(number)
            if loaded is None:
                return
            loaded.logged = logged
            yield sender.pickled(loaded)


def _unchanged(item: Any) -> Any:
    return item


def read_ahead(
    reader: Reader, numbers: range, workers: int, device: torch.device, may_split: bool = False
) -> Generator[Loaded, None, None]:
    """Yield the batches with these numbers. All ranks call it.

    With `may_split`, the dataset sees which worker it is in.
    """
    fetcher = reader.fetcher
    fetcher.generators.agree_across_ranks()
    if not workers:
        with fetcher.generators.restored():
            for number in numbers:
                with fetcher.loading():
                    loaded = on_one_thread(reader.read, number)
                if loaded is None:
                    return
                yield loaded
        return
    is_pinned = device.type in ("cuda", "xpu")
    with closing(
        _from_workers(_RoundRobin(reader, numbers, may_split), workers, is_pinned)
    ) as items:
        for number, item in zip(numbers, items, strict=False):
            with fetcher.loading():
                fetcher.worker_batches += 1
            is_due = fetcher.worker_batches in _COMPARED_BATCHES or number == numbers[-1]
            if is_due and fetcher.is_repeatable and not is_stream(fetcher.dataset):
                _compare_with_own(reader, number, item)
            yield item


class _ReadingTwice:
    """Reads a batch twice, and reports both and what the second read has changed."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.fetcher = reader, reader.fetcher

    def read(self, number: int) -> Loaded:
        dataset, label = self.fetcher.dataset, self.fetcher.label
        first = self.reader.read(number)
        assert first
        before, state = fingerprint_of(first.batches), fingerprint(state_of(dataset))
        watch = Watch(label, dataset)
        second = self.reader.read(number)
        assert second
        if fingerprint(state_of(dataset)) != state:
            raise UserError(
                f"Loading changes the state_dict of {label} in a loader worker, where no "
                "checkpoint sees it. Use trainer.workers=0, or make __getitem__ depend on its "
                "index alone."
            )
        return Loaded([first.batches, before == fingerprint_of(second.batches), watch.changes()], 0)


def _compare_with_own(reader: Reader, number: int, loaded: Loaded) -> None:
    """Refuse a worker's batch that differs from what the rank's copy of the dataset gives.

    A new worker reads that copy, so that the rank opens no file and starts no thread for it.
    """

    def read_own() -> tuple[str, bool, list[str]]:
        once = _RoundRobin(_ReadingTwice(reader), range(number, number + 1), may_split=False)
        with closing(_from_workers(once, 1, is_pinned=False)) as items:
            batches, repeats, changed = next(items).batches
        return fingerprint_of(batches), repeats, changed

    label = reader.fetcher.label
    own, repeats, changed = read_own()
    if repeats and own == fingerprint_of(loaded.batches):
        return
    if changed and not repeats:
        names = ", ".join(changed[:3])
        cause = f"Loading changes {names}, and the same indices then give other samples."
    elif own == read_own()[0]:
        cause = (
            f"The samples of {label} depend on what was loaded before them, or on an edit that "
            "the loader workers have not seen."
        )
    else:
        reader.fetcher.is_repeatable = False
        if world.current().rank == 0:
            logging.getLogger(__name__).warning(
                f"{label} gives other samples for the same indices and seeds, with or without "
                "workers, so the run cannot be repeated. If it makes an RNG without a seed for "
                "each sample, keep that RNG in an attribute."
            )
        return
    raise UserError(
        f"{cause} Each loader worker has a copy of its own, so the result would depend on "
        "trainer.workers. Make __getitem__ depend on its index and regkit.progress() alone, or "
        "use trainer.workers=0."
    )


def _from_workers(
    dataset: _RoundRobin, workers: int, is_pinned: bool
) -> Generator[Loaded, None, None]:
    pool = _start_workers(dataset, workers, is_pinned)
    try:
        while (item := pool.next()) is not None:
            if isinstance(item, _Failure):
                item.error.worker_traceback = item.traceback  # type: ignore[attr-defined]
                raise item.error from WorkerError(f"\n{item.traceback}")
            yield item
    finally:
        pool.end()


def _start_workers(dataset: _RoundRobin, workers: int, pin: bool) -> "WorkerPool":
    """Start the workers, and retry: a fork hangs if another thread, such as gloo's, held a lock."""
    for _ in range(3):
        arrived = mmap.mmap(-1, workers) if start_method() == "fork" else None
        with warnings.catch_warnings(), signals.stop_signals_blocked():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                dataset,
                batch_size=None,
                num_workers=workers,
                collate_fn=_unchanged,
                worker_init_fn=functools.partial(_init_worker, arrived, os.getpid()),
                pin_memory=pin,
                timeout=PATIENCE_SECONDS,
                generator=torch.Generator(),  # or it would draw from the global one
                multiprocessing_context=start_method(),
            )
            try:
                pool = WorkerPool(loader)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                if arrived is not None:  # a fork pickles nothing
                    raise
                raise UserError(
                    f"Loader workers that start by {start_method()} need "
                    f"{dataset.reader.fetcher.label} and its sampler pickled, which failed: "
                    f"{error}. Make that object at its first use, or use trainer.workers=0."
                ) from None
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            if arrived is None or all(arrived[:]) or pool.dead_worker_status():
                return pool
            time.sleep(0.001)
        logging.getLogger(__name__).warning("A loader worker did not start. Starting them again.")
        pool.end()
    raise UserError("Loader workers hang when they are forked. Use trainer.workers=0.")


def _init_worker(arrived: mmap.mmap | None, rank_pid: int, worker: int) -> None:
    gc.freeze()  # freeing the parent's garbage would call CUDA, which a fork cannot use
    # The rank may be dead by now, and the worker's parent another process.
    signals.die_with_parent(os.getppid() if start_method() == "forkserver" else rank_pid)
    if arrived is not None:
        arrived[worker] = 1


def start_method() -> str:
    chosen = torch.multiprocessing.get_start_method(allow_none=True)
    # Any use of multiprocessing, such as tqdm's lock, makes Python's default look chosen.
    if chosen and chosen != torch.multiprocessing.get_all_start_methods()[0]:
        return chosen
    return "fork" if sys.platform == "linux" else "spawn"


_pools: list["WorkerPool"] = []


class _Interrupted(Exception):
    pass


class _OnChildExit:
    """Handles SIGCHLD by interrupting only the wait for a batch.

    Half a message would make that wait endless. torch's own handler raises wherever the loop is,
    even in a hook that would swallow the error.
    """

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if callable(self.previous):
            self.previous(number, frame)
        for pool in _pools:
            if pool.is_awaited and pool.dead_worker_status():
                pool.is_awaited = False
                raise _Interrupted


class WorkerPool:
    def __init__(self, loader: Any) -> None:
        self.is_awaited = self._has_warned = False
        self._has_handler = threading.current_thread() is threading.main_thread()
        self._items: Any = iter(loader)
        self._workers = take_over_workers(self._items)
        if self._has_handler:
            if not isinstance(handler := signal.getsignal(signal.SIGCHLD), _OnChildExit):
                signal.signal(signal.SIGCHLD, _OnChildExit(handler))
            _pools.append(self)

    def dead_worker_status(self) -> int | None:
        """Return the exit status of a worker that has died, or None."""
        return next(filter(None, (worker.exitcode for worker in self._workers)), None)

    def next(self) -> Any:
        """Return the next item, or None at the end."""
        try:
            try:
                self.is_awaited = True
                if not self.dead_worker_status():
                    return self._wait_for_item()
            finally:
                self.is_awaited = False
        except Exception as error:
            if is_out_of_files(error):
                raise UserError(f"A batch cannot be received. {OUT_OF_FILES}") from None
            # A worker's socket closes a moment before its exit can be seen.
            wait([worker.sentinel for worker in self._workers], timeout=1)
            for worker in self._workers:
                worker.join(0.1)
            if not self.dead_worker_status() and "exited unexpectedly" not in str(error):
                raise
        raise UserError(_explain(self.dead_worker_status() or 0))

    def _wait_for_item(self) -> Any:
        while True:
            try:
                if isinstance(item := next(self._items, None), Exception):
                    raise item
                return item
            except RuntimeError as error:
                if "DataLoader timed out" not in str(error) or self.dead_worker_status():
                    raise
            if has_dead_pin_thread(self._items):
                raise UserError(
                    "torch's thread that pins batches has ended with the error above. "
                    "trainer.workers=0 needs no such thread."
                )
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger(__name__).warning(
                    f"No batch has come from the loader workers for {PATIENCE_SECONDS:g} s. If the "
                    "dataset's constructor starts threads or a pool, a worker has none of them: "
                    "start them at first use, or use trainer.workers=0. A second SIGTERM quits."
                )

    def end(self) -> None:
        if self._has_handler:
            _pools.remove(self)
            if not _pools and isinstance(handler := signal.getsignal(signal.SIGCHLD), _OnChildExit):
                signal.signal(signal.SIGCHLD, handler.previous or signal.SIG_DFL)
        shut_down(self._items, has_dead_worker=bool(self.dead_worker_status()))
        for worker in self._workers:  # one that is stuck ignores torch's SIGTERM
            worker.kill()
            worker.join()


def _explain(status: int) -> str:
    if status >= 0:
        return f"A loader worker exited with status {status}. trainer.workers=0 may show why."
    hint = {
        signal.SIGKILL: "Memory may have run out: try fewer trainer.workers.",
        signal.SIGBUS: "Shared memory may have run out: enlarge /dev/shm, or try fewer workers.",
    }.get(name := signal.Signals(-status), "trainer.workers=0 may show why.")
    return f"A loader worker was killed by {name.name}. {hint}"
