"""Signals as text, one a row: the UCR archive's .tsv and .ts files, and CSV files. Their lengths may differ."""

import csv
import itertools
import logging
import os
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nago.core import sizes, values
from nago.core.errors import ConfigError, listed, printable
from nago.data import images, sound
from nago.data.arrays import means_no_groups, refuse_unnamed_groups
from nago.data.dataset import Arrays, Dataset
from nago.data.formats.base import Format, Loader, Signals, only_split
from nago.data.formats.layouts import Reading, split_role
from nago.data.formats.signal_text import (
    FEWEST_STEPS,
    LABEL_COLUMNS,
    NUMBER,
    Line,
    Rows,
    is_header,
    plain,
    signal_in,
    table_lines,
    text_lines,
)
from nago.data.listing import holds_images
from nago.settings import FileSettings
from nago.targets.base import TRAIN

_OF_FILES = ("path", "file", "image", "img", "file_name", "image_path")
_OF_ROWS = re.compile(r"|unnamed: ?\d+|(.*[\W_])?(id|index|row|no)", re.IGNORECASE)
log = logging.getLogger(__name__)


class SignalFormat(Format):
    """A file, with any that is named like it but for the split; or the folder of such files."""

    settings: ClassVar[tuple[str, ...]] = ("target",)

    @abstractmethod
    def read(self, path: Path, settings: FileSettings) -> Rows: ...

    def _is_own(self, path: Path) -> bool:
        return Format.holds(self, path)

    def _training_files(self, folder: Path) -> list[Path]:
        named = (file for file in sorted(folder.glob("[!.]*")) if split_role(file.name)[0] == TRAIN)
        return list(filter(self._is_own, named))

    def holds(self, path: Path) -> bool:
        return bool(self._training_files(path)) and not holds_images(path) if path.is_dir() else self._is_own(path)

    def _files(self, path: Path) -> dict[str, Path]:
        if path.is_dir() and len(found := self._training_files(path)) > 1:
            raise ConfigError(printable(f"{path} holds {listed([one.name for one in found])}. Give one of them."))
        path = found[0] if path.is_dir() else path

        def without_role(name: str) -> str:
            return re.sub("train(ing)?|test(ing)?|val(id(ation)?)?", "", name.lower())

        beside = (one for one in sorted(path.parent.iterdir()) if without_role(one.name) == without_role(path.name))
        files = {role: one for one in [*beside, path] if (role := split_role(one.name)[0]) and one.is_file()}
        return files if path in files.values() and TRAIN in files else {TRAIN: path}

    def load(self, loader: Loader, version: int, for_scoring: bool) -> Dataset:
        place, settings = loader.place, loader.place.settings
        given: dict[str, Any] = {}
        for role, path in self._files(place.root).items():
            rows = self.read(path, settings)
            if rows.labels:
                given |= _by_split(rows, role, settings, for_scoring)
            elif role != TRAIN:
                log.warning(printable(f"{path} has no labels, and is unused."))
            else:
                raise ConfigError(
                    printable(f"{path} does not show which column holds the labels. Name it label in a header, ")
                    + "or give --label-column: its name, or without a header first or last."
                )
        rules = Reading(loader.split, True, version, for_scoring).rules
        length = sizes.sides(loader.size)[1] if loader.size else None
        arrays = Arrays.read(given, place.name, "ncl", settings.target, rules=rules, length=length)
        data = arrays(version, for_scoring)
        only_split(loader.split, data.split, place.root)
        return loader.resized(replace(data, test=data.test if loader.with_test else None))

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> Signals:
        files = self._files(path) if path.is_dir() else {TRAIN: path}
        return Signals(self.read(files.get("test") or files[TRAIN], settings).signals)


def _by_split(rows: Rows, role: str, settings: FileSettings, for_scoring: bool) -> dict[str, Any]:
    """The arrays of `Arrays.read`."""
    everything = range(len(rows.signals))

    def column(given: str | None, usual: str) -> str | None:
        kind = f"column of {printable(rows.path)}"
        return values.choice(kind, given, rows.columns) if given else values.find(usual, rows.columns)

    split = column(settings.split_column, "split")
    group = None if means_no_groups(settings.group_column) else column(settings.group_column, "group")
    if unused := [name for name in rows.columns if name not in (*rows.labels, split, group)]:
        if not (group or settings.group_column or for_scoring):
            labels = np.unique(rows.columns[rows.labels[0]], return_inverse=True)[1]
            refuse_unnamed_groups(str(rows.path), {name: np.array(rows.columns[name]) for name in unused}, labels)
        log.warning(f"These columns of {printable(rows.path)} are unused: {listed(unused)}.")
    roles: list[Any] = [split_role(text)[0] for text in rows.columns[split]] if split else [role] * len(everything)
    if split and None in roles:
        raise rows.cells([split], everything).error(
            at := roles.index(None), rows.columns[split][at], ". Write train, val or test."
        )
    given: dict[str, Any] = {}
    for part in dict.fromkeys(roles):
        own = [row for row in everything if roles[row] == part]
        given |= {f"x_{part}": [rows.signals[row] for row in own], f"y_{part}": rows.cells(rows.labels, own)}
        given |= {f"groups_{part}": rows.cells([group], own)} if group else {}
    return given


class TsFiles(SignalFormat):
    """The .ts files of the UCR and UEA archives: below @data, channels and then the label, between colons."""

    suffixes = (".ts",)

    def read(self, path: Path, settings: FileSettings) -> Rows:
        lines = ((number, text.strip()) for number, text in text_lines(path))
        header = [text.lower().split() for _, text in itertools.takewhile(lambda one: one[1].lower() != "@data", lines)]
        flags = {words[0] for words in header if words[1:2] == ["true"]}
        if "@timestamps" in flags:
            raise ConfigError(printable(f"{path} has time stamps. Save its values at even steps, without them."))
        is_labelled = bool(flags & {"@classlabel", "@targetlabel"})
        rows = Rows(path, columns={"label": []}, labels=["label"] * is_labelled)
        for number, text in lines:
            parts, place = text.split(":"), f"{path}, row {number}"
            rows.columns["label"] += [parts.pop().strip()] if is_labelled else []
            channels = [signal_in([cell.strip() for cell in part.split(",")], place, set()) for part in parts]
            if len(set(map(len, channels))) != 1 or len(channels) != len(rows.signals[0] if rows.signals else channels):
                raise ConfigError(printable(f"{place} needs as many channels as the others, all of one length."))
            rows.numbers.append(number)
            rows.signals.append(np.stack(channels))
        if not rows.signals:
            raise ConfigError(printable(f"{path} has no signals below a line @data, as a .ts file of the UCR has."))
        return rows


class SignalTables(SignalFormat):
    """A CSV file with a signal in each row. Without a header, the label is the first cell or the last."""

    suffixes: ClassVar[tuple[str, ...]] = (".csv", ".tsv", ".csv.gz")
    settings = ("target", "label_column", "split_column", "group_column")

    def _is_own(self, path: Path) -> bool:
        """Its rows are mostly numbers, and name no files."""
        try:
            head = [cells for _, cells in itertools.islice(table_lines(path), 3)] if Format.holds(self, path) else []
        except (ConfigError, csv.Error):
            return False
        texts = [cell for cells in head for cell in cells if cell and not NUMBER.fullmatch(cell)]
        texts += [part for text in texts for part in re.split("[,;]", text) if part]  # Lists may hide the delimiter.
        names_files = any(
            values.find(text, _OF_FILES)
            or os.path.splitext(text)[1].lower() in images.SUFFIXES | sound.SUFFIXES
            or os.path.isfile(os.path.join(path.parent, text))
            for text in texts
        )
        return not names_files and any(sum(map(bool, map(NUMBER.fullmatch, one))) >= FEWEST_STEPS for one in head)

    def _label_end(self, path: Path, ends: dict[str, list[str]]) -> str | None:
        """That which alone holds names, or a few whole numbers."""

        def is_of_classes(cells: list[str]) -> bool:
            found = set(map(plain, cells))
            are_whole = all(float(cell).is_integer() for cell in found if NUMBER.fullmatch(cell))
            return are_whole and (1 < len(found) <= len(cells) / 2 or not any(map(NUMBER.fullmatch, found)))

        likely = [end for end, cells in ends.items() if is_of_classes(cells)]
        return likely[0] if len(likely) == 1 else None

    def read(self, path: Path, settings: FileSettings) -> Rows:
        try:
            lines = table_lines(path)
            if not (first := next(lines, None)):
                raise ConfigError(printable(f"{path} has no row with {FEWEST_STEPS} numbers or more."))
            if is_header(first[1]):
                return self._with_header(path, first[1], lines, settings)
            return self._without_header(path, settings)
        except csv.Error as error:
            raise ConfigError(printable(f"{path} cannot be read as CSV: {error}. Repair the file.")) from error

    def _without_header(self, path: Path, settings: FileSettings) -> Rows:
        def filled() -> Iterator[Line]:
            for number, cells in table_lines(path):
                yield number, cells[: max(at for at, cell in enumerate(cells) if cell) + 1]

        pairs = [(cells[0], cells[-1]) for _, cells in filled()]
        ends = {"first": [one for one, _ in pairs], "last": [one for _, one in pairs]}
        named = settings.label_column and values.choice("label_column without a header", settings.label_column[0], ends)
        end = named or self._label_end(path, ends)
        rows = Rows(path, columns={"label": ends[end]}, labels=["label"]) if end else Rows(path)
        marks: set[str] = set()
        for number, cells in filled():
            rows.numbers.append(number)
            steps = cells[end == "first" : len(cells) - (end == "last")]
            rows.signals.append(signal_in(steps, f"{path}, row {number}", marks)[None])
        return rows

    def _with_header(self, path: Path, header: list[str], lines: Iterator[Line], settings: FileSettings) -> Rows:
        """The signal's columns are those that are named alike but for a number, or else all that have no other use."""
        kind = f"column of {printable(path)}"
        usual = [name for label in LABEL_COLUMNS if (name := values.find(label, header))][:1]
        labels = [values.choice(kind, name, header) for name in settings.label_column or usual]
        roles = [settings.split_column or "split", settings.group_column or "group", *labels]
        free = [at for at, name in enumerate(header) if not values.find(name, roles) and not _OF_ROWS.fullmatch(name)]
        stems = {at: re.sub(r"[-+]?\d+([.,]\d+)?", "0", header[at].lower()) for at in free}
        stem, count = next(iter(Counter(stems.values()).most_common(1)), ("", 0))
        steps = [at for at in free if stems[at] == stem] if count > len(free) / 2 else free
        others = {header[at]: at for at in sorted(set(range(len(header))).difference(steps)) if header[at]}
        rows = Rows(path, columns={name: [] for name in others}, labels=labels)
        marks: set[str] = set()
        for number, cells in (line for line in lines if line[1] != header):
            if any(cells[len(header) :]):
                raise ConfigError(printable(f"{path}, row {number} has more cells than the header. Name them there."))
            cells += [""] * (len(header) - len(cells))
            rows.numbers.append(number)
            rows.signals.append(signal_in([cells[at] for at in steps], f"{path}, row {number}", marks)[None])
            for name, at in others.items():
                rows.columns[name].append(cells[at])
        if not rows.signals:
            raise ConfigError(printable(f"{path} has a header and no rows."))
        return rows


class UcrTables(SignalTables):
    """The UCR archive's NAME_TRAIN.tsv and NAME_TEST.tsv, or its older .txt files. The label comes first."""

    suffixes = ("_train.tsv", "_test.tsv", "_train.txt", "_test.txt")

    def _label_end(self, path: Path, ends: dict[str, list[str]]) -> str:
        return "first"
