"""`nago doctor`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import nago
from nago.cli import console
from nago.cli.command import Report


def doctor(
    folder: Annotated[Path, typer.Argument(help="Where studies and runs will lie, to try its file locks.")] = Path(),
    **settings: Any,
) -> Report:
    """Check this machine, and time each back end. Paste the result into a bug report."""
    console.say("Checking. This takes up to five minutes.")
    result = nago.doctor(folder, **settings)
    lines = [f"{'ok' if check['ok'] else 'FAILED':6} {check['name']}: {check['detail']}" for check in result["checks"]]
    return Report(result, lines, console.call("bench"), status=0 if result["ok"] else 1)
