"""Write a report."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from nago.architecture.drawing import render
from nago.core import files, values
from nago.core.errors import ConfigError, printable
from nago.core.sheets import any_text, for_spreadsheets
from nago.reporting import evidence, findings, paper, units
from nago.reporting.answer import answer
from nago.reporting.auto import auto_sections
from nago.reporting.failures import failures
from nago.reporting.figures import figure, matrix_figure
from nago.reporting.front import front
from nago.reporting.hpbandster import export_hpbandster
from nago.reporting.page import page
from nago.reporting.parts import Section, opening
from nago.reporting.runs import run_answers, run_sections
from nago.reporting.subjects import Subject, Trained, check_folder, runs_in, short_names
from nago.study.contenders import SEARCHING, StoredAuto, in_lap, is_finished, latest_step
from nago.study.manifest import STUDY_FILE
from nago.study.results import Results
from nago.train.run import FINAL, Run

FORMATS = ("html", "pdf", "png", "csv", "latex", "markdown", "hpbandster")
_TABLES = {"latex": ("table.tex", paper.latex), "markdown": ("table.md", paper.markdown)}
MAX_STUDIES = 64
"""Studies and runs together."""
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
    """`files` are all that were written, the page first. `tables` has one for each section with rows.

    A report on studies also has the table `trials`. `notes` say what cannot be told.
    """

    files: list[Path]
    tables: dict[str, pd.DataFrame]
    notes: list[str]


@dataclass(frozen=True)
class _Content:
    """What a page is about, by `names`, and what it says."""

    names: list[str]
    studies: list[Subject]
    sections: list[Section]
    runs: list[Trained]


def _of_auto(folder: Path, with_inputs: bool) -> _Content:
    [name] = short_names([folder])
    sections = auto_sections(folder, name, with_inputs)
    searched = in_lap(SEARCHING, StoredAuto.read(folder).raced_lap)
    final = [Trained(Run(folder / FINAL), name)]
    if not (folder / searched / STUDY_FILE).is_file():
        return _Content([name], [], sections, final)
    search = Subject(Results(folder / searched), searched, 0)
    found = (section([search]) for section in SECTIONS if section is not answer)
    sections += [replace(one, title=f"Search: {one.title}") for one in found if one.rows or one.plots]
    return _Content([name], [search], sections, final)


def _of_folders(given: Sequence[Path], with_inputs: bool) -> _Content:
    steps = map(latest_step, given)
    found = [one for step in steps for one in [run.folder for run in runs_in(step)] or [step]]
    folders = list({folder.resolve(): folder for folder in found}.values())
    if len(folders) > MAX_STUDIES:
        raise ConfigError(f"A report takes 1 to {MAX_STUDIES} studies and runs, but got {len(folders):,}. Name fewer.")
    names = short_names(folders)
    studies: list[Subject] = []
    runs: list[Trained] = []
    for folder, name in zip(folders, names, strict=True):
        check_folder(folder)
        if inner := runs_in(folder):
            runs.append(Trained(inner[0], name, len(runs) + len(studies)))
        else:
            studies.append(Subject(Results(folder), name, len(runs) + len(studies), has_rivals=len(folders) > 1))
    sections = [section(studies) for section in SECTIONS] if studies else [opening([], units.ABOUT_COSTS, "run")]
    if runs:
        first = sections[0]
        both = opening([*first.answers, *run_answers(runs)], first.about, "study" if studies else "run")
        sections = [replace(both, notes=first.notes), *sections[1:], *run_sections(runs, with_inputs)]
    return _Content(names, studies, sections, runs)


def _pictures(section: Section, format: str) -> list[bytes]:
    return [
        *(figure(plot, format) for plot in section.all_plots),
        *(matrix_figure(matrix, format) for matrix in section.matrices),
        *(render(drawing.arch, format) for drawing in section.drawings),
    ]


def report(
    studies: StudyLike | Iterable[StudyLike],
    output: str | os.PathLike[str] | None = None,
    *,
    formats: str | Sequence[str] = (),
    with_inputs: bool = False,
) -> Report:
    """Write a page on studies, trained runs or a folder of `auto`, finished or not. It runs no plug-in of theirs.

    The page is `output`: by default `report.html` in that folder, or for several in the working folder. `formats` adds
    "pdf" or "png" figures, "csv" tables, a "latex" or "markdown" table for a paper, and "hpbandster" logs, in a folder
    beside the page and of its name. Only `with_inputs` does the page hold any of the data: a run's worst mistakes.
    """
    given = [studies] if isinstance(studies, str) else values.items(studies)
    if not 1 <= len(given) <= MAX_STUDIES:
        raise ConfigError(f"A report takes 1 to {MAX_STUDIES} studies and runs, but got {len(given):,}.")
    wanted = [values.choice("format", name, FORMATS) for entry in values.items(formats) for name in values.items(entry)]
    typed = [one.path if isinstance(one, Results) else one for one in given]
    folders = [values.path("study", one) for one in typed]
    is_one = len({folder.resolve() for folder in folders}) == 1
    home = folders[0] if is_one else Path.cwd()
    path = home / "report.html" if output is None else values.path("output", output)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ConfigError(f"The output {path} must be a file that ends in .html. For figures, add --format pdf.")

    with_inputs = values.boolean("with_inputs", with_inputs)
    is_auto = is_one and is_finished(home)
    content = _of_auto(home, with_inputs) if is_auto else _of_folders(folders, with_inputs)
    subjects = content.studies
    if "hpbandster" in wanted and not subjects:
        raise ConfigError("The format hpbandster holds the trials of a study, and there is none. Leave it out.")
    sections = [section for section in content.sections if not section.is_empty]
    folder = path.with_suffix("")
    tables = {}
    with any_text():
        if subjects:
            trials = pd.concat({one.name: one.study.to_dataframe() for one in subjects}, names=["study"])
            tables["trials"] = trials.reset_index("study").reset_index(drop=True)
        tables |= {section.key: pd.DataFrame(section.records()) for section in sections if section.rows}
    contents = {path: page(content.names, sections, len(content.names) > 1).encode()}
    if "csv" in wanted:
        contents |= {folder / f"{name}.csv": for_spreadsheets(table) for name, table in tables.items()}
    for name, written_as in (_TABLES[format] for format in wanted if format in _TABLES):
        contents[folder / name] = written_as(paper.rows_of([] if is_auto else subjects, content.runs)).encode()
    for format in sorted({"pdf", "png"}.intersection(wanted)):
        for section in sections:
            for number, picture in enumerate(_pictures(section, format), 1):
                contents[folder / f"{section.key}-{number}.{format}"] = picture
    for file, file_content in contents.items():
        files.write_bytes(file, file_content)
    written = list(contents)
    for subject in subjects if "hpbandster" in wanted else []:
        written += export_hpbandster(subject.study, folder / "hpbandster" / (subject.name if subjects[1:] else ""))
    return Report(
        [values.as_typed(file, output or (typed[0] if is_one else "")) for file in written],
        tables,
        [printable(note) for section in sections for note in section.notes],
    )
