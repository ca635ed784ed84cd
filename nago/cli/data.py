"""nago data check."""

from typing import Annotated, Any

import typer
from rich.console import RenderableType

import nago
from nago import sizes, targets, values
from nago.cli import console
from nago.cli.command import Report
from nago.errors import printable


def check(
    dataset: Annotated[str, typer.Argument(help="A data set's name, folder or file.")], **settings: Any
) -> Report:
    """Read every image, and show the classes, their counts in each split, the copies and what is left out."""
    from nago.data.images import CONVERT
    from nago.data.names import NAMED, listed

    with console.bars() as bars:
        bar = bars.add_task("check", total=None, note="")
        found = nago.check_dataset(
            dataset, on_image=lambda done, total: bars.update(bar, completed=done, total=total), **settings
        )
    rows = [
        {"label": label, "class": name} | {part: counts[name] for part, counts in found["counts"].items()}
        for label, name in enumerate(found["classes"])
    ] + [{"class": "all"} | found["images"]]
    if "numbers" in found:
        rows = [{"number": name} | figures | found["images"] for name, figures in found["numbers"].items()]
    outputs = targets.named(found["target"]).counted(len(found["classes"]))
    lines = [
        "",
        f"{found['dataset']}: {outputs}, split: {found['split']}. It trains at {sizes.text(found['image_size'])}. "
        f"Channels: {found['channels']:,}.",
        f"Skipped files: {values.text(found['skipped']) or 'none'}. Broken files: {len(found['broken']) or 'none'}.",
        *(f"  {path}: {reason}" for path, reason in found["broken"].items()),
    ]
    if found["refused"]:
        lines += ["Training refuses these files:", *(f"  {path}: {why}" for path, why in found["refused"].items())]
    if found["other_images"]:
        lines += [f"These images cannot be read. {CONVERT}", *(f"  {path}" for path in found["other_images"])]
    if found["unused"]:
        lines.append(f"Unused folders: {listed(found['unused'])}.")
    across = f", of which {found['copies_across_splits']:,} repeat an image of another split" if found["copies"] else ""
    lines.append(f"Copies: {values.text(found['copies'] or 'none')}{across}.")
    if found["copies_left_out"]:
        lines[-1] += f" So {found['copies_left_out']:,} are left out of training and validation."
    lines += [f"  {listed(group)}" for group in found["copy_groups"][:NAMED]]
    if len(found["copy_groups"]) > NAMED:
        lines.append("  and more, which --json lists")
    shown: list[RenderableType] = [console.table(rows), *map(printable, lines)]
    return Report(found, shown, console.call("search", "--dry-run", dataset=dataset, **settings))
