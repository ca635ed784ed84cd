"""Write a report."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nago import files, values
from nago.architecture.drawing import render
from nago.csv_files import any_text, for_spreadsheets
from nago.errors import ConfigError, printable
from nago.reporting import evidence, findings
from nago.reporting.answer import answer
from nago.reporting.failures import failures
from nago.reporting.figures import figure
from nago.reporting.fronts import front
from nago.reporting.hpbandster_logs import export_hpbandster
from nago.reporting.page import page
from nago.reporting.parts import Section
from nago.reporting.subjects import Subject, subjects_of
from nago.study.results import Results

FORMATS = ("html", "pdf", "png", "csv", "hpbandster")
MAX_STUDIES = 64
SECTIONS = (
    answer,
    findings.winner,
    findings.baselines,
    front,
    findings.progress,
    evidence.budgets,
    evidence.spread,
    evidence.settings,
    evidence.distribution,
    findings.curves,
    failures,
    findings.overview,
)
StudyLike = Results | str | os.PathLike[str]


@dataclass(frozen=True)
class Report:
    """`files` are all that were written, the page first. `tables` has `trials`, and one for each section with rows.

    `notes` say what the studies cannot tell.
    """

    files: list[Path]
    tables: dict[str, pd.DataFrame]
    notes: list[str]


def sections_of(subjects: Sequence[Subject]) -> list[Section]:
    """Those that have something to say."""
    sections = (section(subjects) for section in SECTIONS)
    return [one for one in sections if not one.is_empty]


def report(
    studies: StudyLike | Iterable[StudyLike],
    output: str | os.PathLike[str] | None = None,
    *,
    formats: str | Sequence[str] = (),
) -> Report:
    """Write a page on one study or several, finished or not. It changes nothing of theirs, and runs no plug-in.

    The page is `output`: by default `report.html` in the study, or for several in the working folder. `formats` adds
    "pdf" or "png" figures, "csv" tables and "hpbandster" logs, in a folder beside the page and of its name.
    """
    given = [studies] if isinstance(studies, str) else values.items(studies)
    if not 1 <= len(given) <= MAX_STUDIES:
        raise ConfigError(f"A report takes 1 to {MAX_STUDIES} studies, but got {len(given):,}.")
    wanted = [values.choice("format", name, FORMATS) for entry in values.items(formats) for name in values.items(entry)]
    loaded = (Results(study.path if isinstance(study, Results) else study) for study in given)
    subjects = subjects_of(list({study.folder.resolve(): study for study in loaded}.values()))
    home = subjects[0].study.folder if len(subjects) == 1 else Path.cwd()
    path = home / "report.html" if output is None else values.path("output", output)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ConfigError(f"The output {path} must be a file that ends in .html. For figures, add --format pdf.")

    sections = sections_of(subjects)
    folder = path.with_suffix("")
    with any_text():
        trials = pd.concat({one.name: one.study.to_dataframe() for one in subjects}, names=["study"])
        tables = {"trials": trials.reset_index("study").reset_index(drop=True)}
        tables |= {section.key: pd.DataFrame(section.records()) for section in sections if section.rows}
    contents = {path: page([one.name for one in subjects], sections, len(subjects) > 1).encode()}
    if "csv" in wanted:
        contents |= {folder / f"{name}.csv": for_spreadsheets(table) for name, table in tables.items()}
    for format in sorted({"pdf", "png"}.intersection(wanted)):
        for section in sections:
            for number, plot in enumerate(section.all_plots, 1):
                contents[folder / f"{section.key}-{number}.{format}"] = figure(plot, format)
            for number, drawing in enumerate(section.drawings, 1):
                contents[folder / f"{section.key}-{number}.{format}"] = render(drawing.arch, format)
    for file, content in contents.items():
        files.write_bytes(file, content)
    written = list(contents)
    for subject in subjects if "hpbandster" in wanted else []:
        written += export_hpbandster(subject.study, folder / "hpbandster" / (subject.name if subjects[1:] else ""))
    typed = output or (subjects[0].study.path if len(subjects) == 1 else "")
    return Report(
        [values.as_typed(file, typed) for file in written],
        tables,
        [printable(note) for section in sections for note in section.notes],
    )
