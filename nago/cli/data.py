"""nago data check."""

from typing import Annotated, Any

import typer
from rich.console import RenderableType

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report


def check(dataset: Annotated[str, typer.Argument(help="A data set's name, or a folder.")], **settings: Any) -> Report:
    """Read every image. Show the classes, their counts in each split, and the skipped and broken files."""
    from nago.data.images import CONVERT

    with console.bars() as bars:
        bar = bars.add_task("check", total=None, note="")
        found = nago.check_dataset(
            dataset, on_image=lambda done, total: bars.update(bar, completed=done, total=total), **settings
        )
    rows = [
        {"label": label, "class": name} | {part: counts[name] for part, counts in found["counts"].items()}
        for label, name in enumerate(found["classes"])
    ]
    shown: list[RenderableType] = [
        console.table([*rows, {"class": "all"} | found["images"]]),
        "",
        f"{found['dataset']}: {len(rows):,} classes, split: {found['split']}. It trains at {found['image_size']} px.",
        f"Skipped files: {values.text(found['skipped']) or 'none'}. Broken files: {len(found['broken']) or 'none'}.",
        *(f"  {path}: {reason}" for path, reason in found["broken"].items()),
    ]
    if found["other_images"]:
        shown += [f"These images cannot be read. {CONVERT}", *(f"  {path}" for path in found["other_images"])]
    return Report(found, shown, console.call("search", "--dry-run", dataset=dataset, **settings))
