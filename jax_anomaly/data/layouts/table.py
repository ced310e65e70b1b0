"""A table as DATA: a row for each image, with its mask, region, kind, split and subject."""

import difflib
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace

from etils import epath

from jax_anomaly.data import discovery
from jax_anomaly.data.layouts import names, spreadsheet
from jax_anomaly.data.layouts.dataset import Dataset
from jax_anomaly.data.samples import GOOD, Sample, with_mask_rule
from jax_anomaly.errors import UserError
from jax_anomaly.runtime import paths
from jax_anomaly.runtime.prefetch import ahead

ANOMALOUS = "anomalous"  # the kind of a row that has only its mask to say so

_MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")
_NEGATIVE = ("0", "0.0", "false", "no")  # as a kind, this may mean "no defect" or "not good"
# Passing over such a column would train on defects, or let a patient straddle a split.
_OTHER_NAMES = {
    "kind": ("label", "class", "type", "defect", "anomaly", "anomalous", "abnormal", "status"),
    "mask": ("mask", "seg", "segmentation", "gt", "truth", "annotation"),
    "region": ("roi",),
    "split": ("split", "set", "subset", "partition"),
    "subject": ("subject", "patient"),
}


@dataclass(frozen=True)
class _Entry:
    """One row. `split` and `kind` are `None` until the table or the mask says."""

    where: str
    sample: Sample
    split: str | None
    kind: str | None


def table_samples(path: paths.PathLike) -> list[Sample]:
    """Every row of a table, to be scored: images, regions and subjects, and no labels.

    A sample's name is the path of its first image, which no other row has.
    """
    table = paths.absolute(path)
    sheet = spreadsheet.read(table)
    _refuse_misnamed_columns(table, sheet.columns, ["region"])
    return [replace(s, name=s.files[0], mask=None) for s in _samples(table, sheet)]


def read(table: epath.Path, mask_rule: str) -> Dataset:
    """The data set that a table lists. Refuses one that would train on a defect."""
    sheet = spreadsheet.read(table)
    _refuse_misnamed_columns(table, sheet.columns, _OTHER_NAMES)
    samples = with_mask_rule(_samples(table, sheet), mask_rule)
    names_good = any(names.is_good(row.cells.get("kind", "")) for row in sheet.rows)
    entries = [
        _entry(f"{table}, line {row.line}", row.cells, sample, names_good)
        for row, sample in zip(sheet.rows, samples, strict=True)
    ]
    entries = list(ahead(_with_kind, entries))
    if "split" not in sheet.columns:
        entries = _with_splits(entries)
    _refuse_straddling(entries)
    outlined = any(entry.sample.mask for entry in entries if entry.split == "test")
    spellings: dict[str, str] = {}
    parts: dict[str | None, list[Sample]] = {"train": [], "val": [], "test": []}
    bad = []
    for entry in entries:
        kind = entry.kind or GOOD
        sample = replace(entry.sample, kind=spellings.setdefault(kind.casefold(), kind))
        if entry.split == "val" and kind != GOOD:
            bad.append(replace(sample, mask=None, mask_set=None))
            if not (sample.is_volume and sample.mask):  # else its clear slices are of use too
                continue
        if entry.split != "test":
            sample = _as_normal(sample, entry)
        elif outlined and kind != GOOD and not sample.mask:
            problem = f"{entry.where}: {sample.name} has no mask, unlike other defects: give it one"
            sample = replace(sample, mask_problem=problem)
        parts[entry.split].append(sample)
    return Dataset(str(table), parts["train"], parts["val"], parts["test"], bad)


def _samples(table: epath.Path, sheet: spreadsheet.Sheet) -> list[Sample]:
    """A sample for each row, named as the table names its first image."""
    channels = list(filter(spreadsheet.is_channel, sheet.columns))
    if "image" in channels and len(channels) > 1:
        other = next(column for column in channels if column != "image")
        raise UserError(
            f"{table} has both image and {other}: call every channel image_NAME, "
            f"or rename {other} if it is not one"
        )
    if not sheet.rows:
        raise UserError(f"{table} has no rows below its header: list the images in it")
    channel_names = tuple(column.removeprefix("image_") for column in channels if column != "image")
    samples: list[Sample] = []
    first_lines: dict[str | None, int] = {}
    subjects: dict[str, str] = {}
    for line, cells in sheet.rows:
        sources = tuple(_path(table, cells[column]) for column in channels)
        if None in sources:
            column = channels[sources.index(None)]
            raise UserError(f"{table}, line {line} has no {column}: fill it in, or remove the row")
        name = posixpath.normpath(cells[channels[0]].replace("\\", "/"))
        if (first := first_lines.setdefault(sources[0], line)) != line:
            raise UserError(f"{table} lists {name} on lines {first} and {line}: remove one")
        subject = _given(cells.get("subject", ""))
        sample = Sample(
            name,
            sources if len(sources) > 1 else sources[0],
            mask=_path(table, cells.get("mask", "")),
            subject=subject and subjects.setdefault(subject.casefold(), subject),
            region=_path(table, cells.get("region", "")),
            channel_names=channel_names,
        )
        samples.append(sample)
    return samples


def _given(cell: str) -> str | None:
    return None if cell.casefold() in _MISSING else unicodedata.normalize("NFC", cell)


def _path(table: epath.Path, cell: str) -> str | None:
    """The file that a cell names, with Windows' backslashes and either form of accents."""
    if not _given(cell):
        return None
    cell = cell.replace("\\", "/")
    if paths.is_remote(cell):
        return cell
    if paths.is_remote(table):
        scheme, folder = str(table.parent).split("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(folder, cell))}"
    forms = (cell, *(unicodedata.normalize(form, cell) for form in ("NFC", "NFD")))
    files = [str(table.parent / os.path.expanduser(form)) for form in forms]
    return next((file for file in files if discovery.exists(epath.Path(file))), files[0])


def _refuse_misnamed_columns(table: epath.Path, columns: list[str], used: Iterable[str]) -> None:
    """Refuse a column that seems to stand for a missing one of those that are `used`."""
    unknown = [c for c in columns if c not in spreadsheet.COLUMNS and not spreadsheet.is_channel(c)]
    for wanted in (wanted for wanted in used if wanted not in columns):
        for column in unknown:
            words = [word for word in names.words(column) if word not in ("is", "has")]
            plain = re.sub(r"(?<!s|u)s$|_(path|file|filename|name|id)$", "", "_".join(words))
            alike = difflib.get_close_matches(plain, [wanted], cutoff=0.75)
            if alike or plain in _OTHER_NAMES[wanted] or plain.endswith(f"_{wanted}"):
                raise UserError(
                    f"{table} has a column {column} but none named {wanted}: rename it to "
                    f"{wanted} if that is what it holds, or else to something like notes"
                )


def _entry(where: str, cells: dict[str, str], sample: Sample, names_good: bool) -> _Entry:
    """A row's split and kind as written. `names_good` says that other rows are marked good."""
    for file in sample.files:
        if not paths.is_remote(file) and not discovery.exists(epath.Path(file)):
            encoding = "" if file.isascii() else ", and save the table as CSV in UTF-8"
            raise UserError(
                f"{where}: {file} does not exist: give its path from the table's folder{encoding}"
            )
    split = names.split_of(cells.get("split", ""))
    if "split" in cells and not split:
        raise UserError(f"{where} has the split {cells['split']!r}: write train, val or test")
    written = cells.get("kind", "")
    kind = GOOD if names.is_good(written) or written.casefold() == "none" else _given(written)
    if kind and (names.may_be_good(kind) or (kind.casefold() in _NEGATIVE and not names_good)):
        raise UserError(f"{where} has the kind {kind!r}: write good, or a defect's name")
    if not kind and names_good and not sample.mask and split not in ("train", "val"):
        raise UserError(f"{where} has no kind: write good, or a defect's name")
    return _Entry(where, sample, split, kind)


def _with_kind(entry: _Entry) -> _Entry:
    """The row with the kind that its mask shows, where the split or the figures depend on that."""
    sample, is_test = entry.sample, entry.split == "test"
    by_slice = sample.is_volume and entry.split in ("train", "val")
    if not sample.mask or by_slice or entry.kind not in (None, GOOD):
        return entry
    try:
        if not sample.marks_anything():
            return replace(entry, kind=GOOD)
        if entry.kind == GOOD:
            raise UserError(f"{entry.where} is good, but its mask is not empty: correct one")
    except UserError as error:
        if not is_test:
            raise
        sample = replace(sample, mask_problem=str(error))  # which need not stop `train`
    return replace(entry, sample=sample, kind=entry.kind or ANOMALOUS)


def _with_splits(entries: list[_Entry]) -> list[_Entry]:
    """Anomalous rows, and every row of their subjects, are for testing. The rest train."""
    tested = {e.sample.subject for e in entries if e.kind not in (None, GOOD)} - {None}
    return [
        replace(e, split="train")
        if e.kind in (None, GOOD) and e.sample.subject not in tested
        else replace(e, split="test")
        for e in entries
    ]


def _refuse_straddling(entries: list[_Entry]) -> None:
    splits: dict[str, str | None] = {}
    for entry in entries:
        subject = entry.sample.subject
        if subject and (first := splits.setdefault(subject, entry.split)) != entry.split:
            raise UserError(
                f"{entry.where} puts the subject {subject} in {entry.split}, and an earlier line "
                f"in {first}: keep all rows of a subject in one split"
            )


def _as_normal(sample: Sample, entry: _Entry) -> Sample:
    """A row of `train` or `val`. Only a volume keeps its mask, to tell its clear slices."""
    if sample.is_volume and sample.mask:
        return sample
    if sample.kind != GOOD:
        raise UserError(
            f"{entry.where}: {sample.name} is of the kind {sample.kind!r}, but {entry.split} must "
            "be normal: move it to test, or write good as its kind"
        )
    return replace(sample, mask=None, mask_set=None)
