"""nago refine."""

from typing import Annotated, Any

import typer

from nago.cli.command import Report
from nago.cli.searching import DryRun, Estimate, run_search


def refine(
    start: Annotated[str, typer.Argument(help="A study, to start from samples of its winner, or an architecture.")],
    dry_run: DryRun = False,
    estimate: Estimate = True,
    **flags: Any,
) -> Report:
    """Search for a better single network, and write it as architecture.json. The same command again resumes."""
    from nago.study.refining import refine_settings

    return run_search(refine_settings(start, **{"output": "runs/refine"} | flags), dry_run, estimate)
