"""A Slurm job for each of ours. Jobs outlive their driver, and the next one adopts them.

Results come from the tickets. A job is lost when it says so, or when squeue no longer lists it.
"""

import contextlib
import logging
import re
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nago.core.errors import ConfigError
from nago.engines.base import TICK, Backoff, Job, Outcome, Ticket, pack
from nago.engines.driver import DRIVER, Board
from nago.engines.slurm_commands import Entry, Full, Queue, Unavailable
from nago.engines.slurm_job import ENDED_EARLY, fault_of, node_of

FIRST_SECONDS = 5
"""Between two calls of squeue at the start, and after trouble. They then double, up to the setting."""
_COMPLETING_SECONDS = 120
_REST = 200
"""The driver sleeps at least this many times as long as it worked to look at the tickets."""
_USUAL_WAITS = ("None", "Priority", "Resources", "BeginTime")
_HELD_BY_SLURM = re.compile(r"\bheld\b|JobHoldMaxRequeue")
"""A hold by the user or an administrator, JobHeldUser or JobHeldAdmin, is meant, and stays."""
log = logging.getLogger(__name__)


def cancel_jobs(jobs: Path) -> list[Entry]:
    """End the Slurm jobs of that folder, if this machine has Slurm. Returns those that there were."""
    if not shutil.which("squeue") or not any(jobs.glob("*/*.sh")):
        return []
    queue = Queue(jobs)
    live = [entry for entry in queue.entries() if entry.state != "COMPLETING"]
    queue.end(live)
    return live


@dataclass
class _Sent:
    """One of our jobs. Without an `entry`, Slurm does not have it yet. With `may_adopt`, it may after all."""

    ticket: Ticket
    packed: bytes | None
    may_adopt: bool
    entry: Entry | None = None
    seen_alive: float = 0


class Slurm:
    """`options` are sbatch's. `setup` is lines of shell that run before each job. `poll` is in seconds."""

    def __init__(
        self,
        jobs: Path,
        board: Board,
        slots: int,
        options: Mapping[str, Any],
        setup: Sequence[str],
        timeout: float | None,
        poll: float,
    ) -> None:
        self.slots = slots
        self._jobs = jobs
        self._board = board
        self._options = options
        self._setup = setup
        self._timeout = timeout
        self._queue = Queue(jobs)
        self._in_hand: dict[int, _Sent] = {}
        self._ended: set[int] = set()
        self._listed: list[Entry] | None = None  # None where Slurm may have jobs that we do not know of.
        self._asking = Backoff(min(FIRST_SECONDS, poll), poll)
        self._sending = Backoff(min(FIRST_SECONDS, poll), poll)
        self._obstacle: str | None = None
        self._said = set(_USUAL_WAITS)

    def submit(self, id: int, job: Job) -> None:
        ticket = Ticket.of(self._jobs, id)
        sent = self._in_hand[id] = _Sent(ticket, pack(job), may_adopt=ticket.is_open and id not in self._ended)
        self._ended.discard(id)
        if not sent.may_adopt:  # Otherwise an earlier driver's job may be at work on the ticket.
            self._write(sent)
        self._send_waiting()

    def _write(self, sent: _Sent) -> None:
        if sent.packed:
            sent.ticket.write(sent.packed)
        sent.packed = None

    def _say(self, text: str, level: int) -> None:
        if text not in self._said:
            self._said.add(text)
            log.log(level, "%s", text)

    def _send_waiting(self) -> None:
        waiting = [id for id, sent in self._in_hand.items() if not sent.entry]
        if not waiting or not self._sending.is_due:
            return
        try:
            if self._listed is None:
                self._listed = self._queue.entries()
                self._asking.wait()
            for id in waiting:
                self._send(id, self._listed)
        except Unavailable as error:
            self._sending.wait()
            self._obstacle = str(error)
            self._say(f"{error} The jobs will be submitted again.", logging.WARNING)
            if not isinstance(error, Full):
                self._listed = None
        else:
            self._sending.reset()
            self._obstacle = None

    def _send(self, id: int, listed: list[Entry]) -> None:
        sent = self._in_hand[id]
        own = [entry for entry in listed if entry.name == str(id) and entry.state != "COMPLETING"]
        if own and sent.may_adopt and not fault_of(sent.ticket, own[0].job):
            log.info("Job %d is still with Slurm, as %s.", id, own[0].job)
            sent.entry = own[0]
        elif not sent.ticket.result():
            self._queue.end(own)
            self._write(sent)
            sent.may_adopt = True  # sbatch may time out on a job that Slurm has taken.
            sent.entry = self._sbatch(id, sent.ticket)
        sent.seen_alive = time.monotonic()
        listed[:] = [entry for entry in listed if entry not in own]

    def _sbatch(self, id: int, ticket: Ticket) -> Entry:
        def submit(options: Mapping[str, Any]) -> Entry:
            run = "nago.engines.slurm_job", str(ticket.folder), str(self._timeout or 0)
            return self._queue.submit(str(id), ticket.folder, options, self._setup, *run)

        for nodes in dict.fromkeys(map(frozenset, (self._board.avoided(id), self._board.left_out))):
            if nodes:
                excluded = ",".join(filter(None, [self._options.get("exclude"), *sorted(nodes)]))
                with contextlib.suppress(ConfigError):  # No other node would do.
                    return submit({**self._options, "exclude": excluded})
        return submit(self._options)

    def wait(self) -> dict[int, Outcome]:
        gone = self._gone() if self._asking.is_due and any(sent.entry for sent in self._in_hand.values()) else {}
        started = time.thread_time()
        found = {id: self._outcome(sent, gone.get(id)) for id, sent in self._in_hand.items()}
        rest = max(TICK, _REST * (time.thread_time() - started))
        ended = {id: outcome for id, outcome in found.items() if outcome}
        for id, outcome in ended.items():
            self._finish(id, outcome)
        if not ended:
            self._send_waiting()
            self._show_waits()
            time.sleep(min(rest, self._asking.most))
        return ended

    def _outcome(self, sent: _Sent, why_gone: str | None) -> Outcome | None:
        outcome = sent.ticket.result()
        if not sent.entry:
            return outcome
        outcome = outcome or fault_of(sent.ticket, sent.entry.job)
        if why_gone and not outcome:
            outcome = sent.ticket.give_up(Outcome(error=why_gone, fault="lost"))
        return outcome and replace(outcome, place=node_of(sent.ticket, sent.entry.job))

    def _finish(self, id: int, outcome: Outcome) -> None:
        entry = self._in_hand.pop(id).entry
        self._ended.add(id)
        if outcome.fault:
            self._asking.reset(is_due=False)
        else:
            self._board.saw_work()
            self._sending.reset(is_due=False)  # A place under a submit limit is about to be free.
        if entry and outcome.fault:
            with contextlib.suppress(Unavailable):  # Slurm might run it again. If this fails, `_gone` finds it.
                self._queue.end([entry])

    def _gone(self) -> dict[int, str]:
        """Why each job is lost. A requeued one is COMPLETING for a while, and one on a dead node for ever."""
        self._asking.wait()
        try:
            entries = self._queue.entries()
        except Unavailable as error:
            self._say(f"{error} It will be asked again.", logging.WARNING)
            return {}
        now = time.monotonic()
        listed = {(entry.job, entry.name): entry for entry in entries}
        gone = {}
        for id, sent in self._in_hand.items():
            if not sent.entry:
                continue
            entry = listed.pop((sent.entry.job, str(id)), None)
            sent.entry = entry or sent.entry
            if entry and entry.state != "COMPLETING":
                sent.seen_alive = now
            if not entry or now > sent.seen_alive + _COMPLETING_SECONDS:
                gone[id] = ENDED_EARLY
            elif _HELD_BY_SLURM.search(entry.reason) or entry.state in ("REQUEUE_HOLD", "SPECIAL_EXIT"):
                gone[id] = f"Slurm held its job: {entry.reason}."
                self._board.note_held(entry.reason)
            elif entry.state == "RUNNING":
                self._board.saw_work()
        self._end_strays([entry for entry in listed.values() if entry.name != DRIVER])
        return gone

    def _end_strays(self, entries: Sequence[Entry]) -> None:
        """Further Slurm jobs of ours that have ended or have another. One that runs is about to end by itself."""
        known = {str(id) for id, sent in self._in_hand.items() if sent.entry}
        strays = [
            entry
            for entry in entries
            if entry.state == "PENDING" and (entry.name in known or int(entry.name) in self._ended)
        ]
        with contextlib.suppress(Unavailable):
            self._queue.end(strays)

    def _show_waits(self) -> None:
        reasons = Counter[str]()
        for sent in self._in_hand.values():
            if not sent.entry:
                reasons[f"Slurm has not taken them. {self._obstacle or ''}".strip()] += 1
            elif sent.entry.state == "PENDING" and sent.entry.time_left:
                reasons[f"Slurm says {sent.entry.reason}."] += 1
                if sent.entry.reason not in _USUAL_WAITS:
                    self._say(f"Slurm jobs wait: {sent.entry.reason}.", logging.INFO)
        self._board.set_waiting(reasons)

    def close(self) -> None:
        if count := sum(bool(sent.entry) for sent in self._in_hand.values()):
            log.info("%d Slurm jobs go on. Resume to collect them, or end them by nago cancel.", count)
