"""Run jobs on a Dask cluster that the user has set up. Nothing here listens on a port."""

import contextlib
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import distributed

from nago.core.errors import ConfigError, SearchError
from nago.engines.base import THREAD_SETTINGS, TICK, Job, Outcome, Ticket, pack
from nago.engines.driver import Board
from nago.engines.local import supervise

CONNECT_SECONDS = 20
WORKERS_SECONDS = 3
"""Between two looks at the cluster's workers."""
OUTAGE_SECONDS = 1800
"""How long a scheduler may be away before the search stops."""
_NO_WORKER_HAS = {"nago-placeholder": 1}
log = logging.getLogger(__name__)


def run(folder: str, packed: bytes, timeout: float | None) -> dict[str, Any]:
    """On a worker. Dask only marks a running task as cancelled, as when its driver dies, so this looks for the mark.

    A nanny limits its worker to one OpenMP thread. A job has the worker to itself, and so gets as many as that has.
    """
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    threads = {key: str(worker.state.nthreads) for key in THREAD_SETTINGS if os.environ.get(key) == "1"}

    def is_wanted() -> bool:
        return task.state != "cancelled" and worker.status.name != "closing"

    with tempfile.TemporaryDirectory() as scratch:
        if not (ticket := Ticket(Path(folder))).is_open:  # This machine does not share the driver's disk.
            ticket = Ticket(Path(scratch))
            ticket.write(packed)
        return vars(supervise(ticket, timeout, is_wanted, threads))


def _task() -> Callable[..., dict[str, Any]]:
    """The scheduler unpickles each task, and may lack NAGO. A local function travels as its code."""

    def nago_job(*arguments):  # type: ignore[no-untyped-def]
        try:
            from nago.engines.dask import run
        except ImportError as error:
            return {"error": f"A Dask worker cannot import NAGO ({error}). Install it there.", "fault": "fatal"}
        return run(*arguments)

    return nago_job


def connect(address: str, tls: Mapping[str, Path]) -> distributed.Client:
    """`tls` is empty, or has the files tls_ca, tls_cert and perhaps tls_key."""
    names = {"tls_ca": "tls_ca_file", "tls_cert": "tls_client_cert", "tls_key": "tls_client_key"}
    security = (
        distributed.Security(require_encryption=True, **{names[k]: str(v) for k, v in tls.items()}) if tls else None
    )
    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False, security=security)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot join the Dask scheduler at {address}: {error}. Check it and the TLS files."
        ) from error


class _Gone(SearchError):
    """The scheduler does not answer."""


@dataclass
class _Sent:
    """The `worker` of a job that is not tied to one is where it was last seen."""

    future: Any
    worker: str | None
    is_tied: bool


class Dask:
    """A job is tied to an idle worker. With none, as `slots` beyond the workers allow, Dask places it or scales up.

    With `rejoin`, which makes a new client, the client is ours: it is replaced if the scheduler restarts, and closed.
    """

    def __init__(
        self,
        jobs: Path,
        board: Board,
        client: Any,
        rejoin: Callable[[], Any] | None,
        slots: int | None,
        timeout: float | None,
    ) -> None:
        self._jobs = jobs
        self._board = board
        self._client = client
        self._rejoin = rejoin
        self._gone_since: float | None = None
        self._slots = slots
        self._timeout = timeout
        self._running: dict[int, _Sent] = {}
        self._unsent: dict[int, bytes] = {}
        self._placeholders: list[Any] = []
        self._has_news = threading.Event()
        self._look_at_workers()
        if not slots and len(self._workers) < 2:
            log.warning(
                "Dask has %d workers, and each runs one trial at a time. An adaptive cluster grows only with "
                "--parallel: give its most workers.",
                len(self._workers),
            )

    def _look_at_workers(self) -> None:
        with self._connected():
            threads = self._client.nthreads()
            self._workers: list[str] = sorted(threads)
            self._ask_for_workers(max(threads.values(), default=1))
            if loose := [sent for sent in self._running.values() if not sent.is_tied]:
                places = {key: worker for worker, keys in self._client.processing().items() for key in keys}
                for sent in loose:
                    sent.worker = places.get(sent.future.key, sent.worker)
        self._looked = time.monotonic()

    def _ask_for_workers(self, threads: int) -> None:
        """An adaptive cluster counts on a task for each thread, but a job takes a whole worker.

        So tasks that can never run stand for the other threads. They have the jobs' name, and so their duration.
        """
        wanted = (threads - 1) * (len(self._running) + len(self._unsent)) if self._slots else 0
        while len(self._placeholders) > wanted:
            self._placeholders.pop().release()
        while len(self._placeholders) < wanted:
            self._placeholders.append(self._client.submit(_task(), pure=False, resources=_NO_WORKER_HAS))

    @property
    def slots(self) -> int:
        return self._slots or len(set(self._workers) - self._board.left_out) or 1

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError):
                raise
            raise _Gone(f"The Dask scheduler has gone ({error}). Start it again, and resume.") from error

    def submit(self, id: int, job: Job) -> None:
        self._unsent[id] = pack(job)
        Ticket.of(self._jobs, id).write(self._unsent[id])
        with contextlib.suppress(_Gone):  # `wait` finds that too.
            if self._gone_since is None:
                self._send_waiting()

    def _send_waiting(self) -> None:
        for id in list(self._unsent):
            usable = [name for name in self._workers if name not in self._board.left_out] or self._workers
            preferred = [name for name in usable if name not in self._board.avoided(id)] or usable
            busy = [sent.worker for sent in self._running.values()]
            idle = [name for name in preferred if name not in busy]
            has_spare_slot = len(busy) >= len(usable) and (self._slots or not busy)
            if has_spare_slot and usable == self._workers:
                worker = None
            elif (idle and None not in busy) or has_spare_slot:
                worker = min(idle or usable, key=busy.count)
            else:
                continue
            arguments = str(Ticket.of(self._jobs, id).folder), self._unsent[id], self._timeout
            with self._connected():
                future = self._client.submit(_task(), *arguments, pure=False, workers=worker and [worker])
            del self._unsent[id]
            future.add_done_callback(lambda _: self._has_news.set())
            self._running[id] = _Sent(future, worker, is_tied=worker is not None)

    def wait(self) -> dict[int, Outcome]:
        self._has_news.wait(TICK)
        self._has_news.clear()
        if self._gone_since is not None:
            self._try_to_rejoin(self._gone_since)
            return {}
        try:
            return self._ended()
        except _Gone as error:
            if not self._rejoin:
                raise
            log.warning("The Dask scheduler has gone (%s). The search waits for it.", error.__cause__)
            self._gone_since = time.monotonic()
            lost = Outcome(error="The Dask scheduler has gone.", fault="lost")
            ended = {id: Ticket.of(self._jobs, id).give_up(lost) for id in self._running}
            self._running.clear()
            return ended

    def _try_to_rejoin(self, gone_since: float) -> None:
        assert self._rejoin
        self._board.set_waiting({"The Dask scheduler has gone.": len(self._unsent)})
        with contextlib.suppress(OSError):
            self._client.close(CONNECT_SECONDS)
        try:
            self._client = self._rejoin()
            self._placeholders.clear()
            self._look_at_workers()
        except (ConfigError, _Gone) as error:
            if time.monotonic() > gone_since + OUTAGE_SECONDS:
                raise SearchError(f"{error} Start it again, and resume.") from error
        else:
            self._gone_since = None

    def _ended(self) -> dict[int, Outcome]:
        if time.monotonic() > self._looked + WORKERS_SECONDS:
            self._look_at_workers()
        ended = {
            id: replace(self._outcome(id, sent), place=sent.worker)
            for id, sent in self._running.items()
            if sent.future.done() or (sent.is_tied and sent.worker not in self._workers)
        }
        for id in ended:
            self._running.pop(id).future.release()
        if not ended:
            self._send_waiting()
        waiting = len(self._unsent) + (0 if self._workers else len(self._running))
        self._board.set_waiting({"Dask has no idle worker for them.": waiting} if waiting else {})
        return ended

    def _outcome(self, id: int, sent: _Sent) -> Outcome:
        reason = "its worker has gone"
        if sent.future.done():
            try:
                return Outcome(**sent.future.result(CONNECT_SECONDS))
            except Exception as error:
                self._look_at_workers()
                reason = f"{type(error).__name__}: {str(error)[:300]}"
        return Ticket.of(self._jobs, id).give_up(Outcome(error=f"Dask lost it ({reason}).", fault="lost"))

    def close(self) -> None:
        for future in *self._placeholders, *(sent.future for sent in self._running.values()):
            future.release()
        if self._rejoin:
            self._client.close()
