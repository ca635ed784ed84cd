"""Run jobs on a Dask cluster that the user has set up. Nothing here listens on a port."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import distributed

from nago.engines.base import TICK, Job, Outcome
from nago.engines.processes import supervise
from nago.engines.tickets import Ticket, pack
from nago.errors import ConfigError, SearchError

CONNECT_SECONDS = 20


def _run(folder: Path, packed: bytes, timeout: float | None) -> Outcome:
    """On a worker. Dask only marks a running task as cancelled, as when its driver dies, so this looks for the mark."""
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    with tempfile.TemporaryDirectory() as scratch:
        if not (ticket := Ticket(folder)).is_open:  # This machine does not share the driver's disk.
            ticket = Ticket(Path(scratch))
            ticket.write(packed)
        return supervise(ticket, timeout, lambda: task.state != "cancelled" and worker.status.name != "closing")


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


class Dask:
    """Without `slots`, there is a job for each worker: Dask fails the tasks that only wait on a worker that dies."""

    def __init__(self, jobs: Path, client: Any, is_own: bool, slots: int | None, timeout: float | None) -> None:
        self._jobs, self._client, self._is_own, self._slots, self._timeout = jobs, client, is_own, slots, timeout
        self._running: dict[int, Any] = {}

    @property
    def slots(self) -> int:
        with self._connected():
            return self._slots or max(1, len(self._client.nthreads()))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError):
                raise
            raise SearchError(f"The Dask scheduler has gone ({error}). Start it again, and resume.") from error

    def submit(self, id: int, job: Job) -> None:
        ticket, packed = Ticket.of(self._jobs, id), pack(job)
        ticket.write(packed)
        with self._connected():
            self._running[id] = self._client.submit(_run, ticket.folder, packed, self._timeout, pure=False)

    def wait(self) -> dict[int, Outcome]:
        futures = list(self._running.values())
        with contextlib.suppress(Exception):  # It times out, or raises for a future that was cancelled.
            distributed.wait(futures, TICK, "FIRST_COMPLETED")
        ended = {}
        for id in [id for id, future in self._running.items() if future.done()]:
            future = self._running.pop(id)
            try:
                ended[id] = future.result(CONNECT_SECONDS)
            except Exception as error:
                with self._connected():
                    self._client.nthreads()
                lost = Outcome(error=f"Dask lost it ({type(error).__name__}: {str(error)[:300]}).", fault="lost")
                ended[id] = Ticket.of(self._jobs, id).give_up(lost)
            future.release()
        return ended

    def close(self) -> None:
        for future in self._running.values():
            future.release()
        if self._is_own:
            self._client.close()
