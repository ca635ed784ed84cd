"""Set a study's folder up for a request, or check that the study in it may go on."""

import contextlib
import logging
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from nago import files
from nago.optimizers.problem import ENCODER, PROXIES
from nago.searching.request import Request
from nago.searching.study import Study
from nago.study import journal
from nago.study.baselines import BASELINES
from nago.study.journal import holds_work
from nago.study.manifest import MANIFEST, Manifest, keep_plugins
from nago.study.results import TRIALS
from nago.train.run import ARCHITECTURE, refer

log = logging.getLogger(__name__)


def open_study(request: Request) -> Study:
    """Take the folder's lock and store the settings. A study that holds no work starts afresh."""
    folder = request.common.output or _dated_folder()
    manifest = replace(
        request.manifest,
        dataset=refer(request.data.source if request.trains else None, folder),
        data_dir=refer(request.data.settings.data_dir, folder),
        reading=request.data.reading.given(),
        engine=request.engine.to_dict(lambda path: refer(path, folder)),
        execution=asdict(request.execution)
        | {key: getattr(request.search, key) for key in ("keep_checkpoints", "prune")},
    )
    files.refuse_foreign(folder, MANIFEST)
    with contextlib.ExitStack() as lock:
        lock.enter_context(files.writing_to(folder))
        stored = Manifest.read(folder) if (folder / MANIFEST).exists() else None
        if stored is None:
            manifest.write(folder)  # First, since it marks the folder as a study.
        elif holds_work(folder, request.retry_failed):
            files.refuse_changes(folder, stored.frozen(), manifest.frozen())
            manifest = replace(manifest, chosen=stored.chosen)
        else:
            is_changed = bool(files.changes(stored.frozen(), manifest.frozen()))
            manifest = manifest if is_changed else replace(manifest, chosen=stored.chosen)
            _start_afresh(folder, is_changed)
        if encoder := request.options.get("encoder"):
            encoder.save(folder / ENCODER)
        replace(manifest, plugins=keep_plugins(folder, request.common.plugins, stored)).write(folder)
        return Study(
            request.typed_output or folder, request.known, request.method.optimizer, request.space.domain, request.timer
        ).open(lock.pop_all())


def _dated_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("search-%Y%m%d-%H%M%S-"), dir="runs")).absolute()


def _start_afresh(folder: Path, is_changed: bool) -> None:
    """Move away what would mislead the new start: failed trials, and all that was made under other settings."""
    has_failed = holds_work(folder, retry_failed=False)
    names = [journal.JOURNAL] if has_failed or is_changed else []
    names += [TRIALS, BASELINES, ENCODER, PROXIES, ARCHITECTURE] if is_changed else []
    if aside := files.set_aside(folder, *(folder / name for name in names)):
        reason = "All its trials had failed" if has_failed else "It has no trials, and the settings are new"
        log.warning("%s starts afresh. %s. Its earlier files are in %s.", folder, reason, aside)
