"""What is in a data set, and what is wrong with it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from etils import epath
from PIL import Image

from jax_anomaly.data import masks
from jax_anomaly.data.layouts import Dataset
from jax_anomaly.data.layouts.names import TABLE_ADVICE
from jax_anomaly.data.placement.grid import Grid
from jax_anomaly.data.preprocess import InputFormat
from jax_anomaly.data.samples import GOOD, Sample, describe_shape
from jax_anomaly.data.survey import Survey
from jax_anomaly.errors import UserError
from jax_anomaly.runtime import paths
from jax_anomaly.runtime.prefetch import ahead

_IMAGES_TO_CONFIRM = 9


@dataclass
class Group:
    """Figures for one part of the data, such as `test/crack`."""

    count: int = 0
    sizes: Counter[str] = field(default_factory=Counter)
    depths: Counter[str] = field(default_factory=Counter)
    voxels: Counter[str] = field(default_factory=Counter)  # sizes, of volumes
    fields: Counter[str] = field(default_factory=Counter)  # of view
    coverage: list[float] = field(default_factory=list)  # of each mask


@dataclass
class _Finding:
    size: str | None = None
    depth: str = ""
    voxel: str | None = None
    field: str = ""
    content: bytes | None = None
    coverage: float | None = None
    problem: str | None = None
    label_like: bool = False
    nbytes: int = 0


def require_one_kind(samples: Sequence[Sample]) -> None:
    """Refuse a mixture of images and volumes."""
    examples = {sample.is_volume: sample.name for sample in samples}
    if len(examples) > 1:
        raise UserError(
            f"{examples[True]} is a volume and {examples[False]} an image: "
            "keep the two kinds in separate folders"
        )


def refuse_label_images(samples: Sequence[Sample], flags: Sequence[bool]) -> bool:
    """Whether label-like images are normal for this set, as they are for line art and digits.

    `flags` has `masks.is_plainly_labels` of each sample. Label images among continuous-tone ones
    are masks that have strayed, and are refused. A few of the other samples are read to tell.
    """
    if not _are_continuous_tone([s for s, flag in zip(samples, flags, strict=True) if not flag]):
        return True
    if flagged := [sample.name for sample, flag in zip(samples, flags, strict=True) if flag]:
        raise UserError(_stray_labels(flagged))
    return False


def fitted_ignore_mask(mask: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """The ignore mask stretched to a scan's shape. A flat one applies to every slice."""
    if len(mask) == 1 and mask.shape[1:] != shape[1:]:
        image = Image.fromarray(mask[0]).resize((shape[2], shape[1]), Image.Resampling.NEAREST)
        mask = np.array(image)[None]
    if len(mask) > 1 and mask.shape != shape:
        raise UserError(
            f"{name} is {describe_shape(shape)} but score.ignore_mask is "
            f"{describe_shape(mask.shape)}: a volume's ignore mask must have its shape"
        )
    return np.broadcast_to(mask, shape)


def cheap_problems(dataset: Dataset) -> Iterator[str]:
    """Missing masks and copied files: what can be found without decoding the set."""
    yield from (sample.mask_problem for sample in dataset.test if sample.mask_problem)

    def key(sample: Sample) -> tuple[int, bytes] | None:
        if not isinstance(sample.source, str) or paths.is_remote(sample.source):
            return None
        try:
            path = epath.Path(sample.source)
            with path.open("rb") as stream:
                size = stream.seek(0, 2)
                stream.seek(size // 2)
                return size, stream.read(256)
        except OSError:
            return None

    seen: dict[tuple[int, bytes] | None, Sample] = {}
    for part in (dataset.train, dataset.val, dataset.test) if dataset.val or dataset.test else ():
        keyed = {key(sample): sample for sample in part}
        for found, sample in keyed.items():
            if found in seen and found and _is_copy(sample, seen[found]):
                yield _leak(sample.name, seen[found].name)
        seen |= keyed


def summarised(problems: Iterable[str], most: int = 3) -> list[str]:
    """The first few problems, and a line that counts the rest."""
    found = list(problems)
    rest = f"and {len(found) - most} more: `jax-anomaly check` lists them"
    return found[:most] + ([rest] if len(found) > most else [])


def inspect(
    dataset: Dataset, progress: Callable[[Iterator, int], Iterator]
) -> tuple[dict[str, Group], list[str]]:
    """The figures of each group, and every problem, from reading all of the set."""
    parts = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    entries = [(part, sample) for part, samples in parts.items() for sample in samples]
    listed = {sample.name for sample in dataset.val}  # a volume with a mask may be in both
    entries += [("val", sample) for sample in dataset.bad if sample.name not in listed]
    groups: dict[str, Group] = defaultdict(Group)
    problems: list[str] = []
    first_seen: dict[bytes | None, tuple[str, str]] = {}
    try:
        require_one_kind([sample for _, sample in entries])
        dataset.require_training_images()
    except UserError as error:
        problems.append(str(error))
    flags = []
    survey = Survey.of(dataset.train)
    input_format = survey.input_format((1, 1))
    if survey.sort:
        input_format = replace(input_format, grid=Grid(survey.sort.coarse, 1, survey.sort))
    findings = ahead(lambda entry: _examine(entry[1], input_format), entries, lambda f: f.nbytes)
    for (part, sample), found in zip(entries, progress(findings, len(entries)), strict=True):
        group = groups[f"{part}/{sample.kind}"]
        group.count += 1
        flags.append(found.label_like)
        if found.size:
            group.sizes[found.size] += 1
            group.depths[found.depth] += 1
        if found.voxel:
            group.voxels[found.voxel] += 1
            group.fields[found.field] += 1
        if found.coverage is not None:
            group.coverage.append(found.coverage)
        if found.problem:
            problems.append(found.problem)
        earlier_part, earlier = first_seen.setdefault(found.content, (part, sample.name))
        if found.content and earlier_part != part:
            problems.append(_leak(sample.name, earlier))
    if any(flags):
        try:
            refuse_label_images([sample for _, sample in entries], flags)
        except UserError as error:
            problems.append(str(error))
    return groups, list(dict.fromkeys(problems))  # all masks share a refusal of their rule


def _examine(sample: Sample, input_format: InputFormat) -> _Finding:
    found = _Finding()
    try:
        scan = sample.read()
        found.size, found.nbytes = describe_shape(scan.shape), 8 * scan.pixels.nbytes
        found.label_like = masks.is_plainly_labels(scan)
        channels = scan.pixels.shape[-1]
        colour = {1: "grey", 3: "colour"}.get(channels, f"in {channels} channels")
        if len(sample.channel_names) > 1:
            colour = f"in the channels {', '.join(sample.channel_names)}"
        stored = scan.geometry.image.get_data_dtype() if scan.geometry else scan.pixels.dtype
        found.depth = f"{stored.name} {colour}"
        # Hashed as the network would see it, so that a copy in another format is found too.
        levels = np.round(input_format.scale(scan, sample, scan.shape[1:]) * 127.5 + 127.5)
        if levels.min() < levels.max():
            found.content = hashlib.sha256(levels.astype(np.uint8).data).digest()
        region = sample.read_region(scan)
        if scan.geometry:
            sizes = np.array(scan.geometry.spacing)
            found.voxel = f"voxels of {_millimetres(sizes)}"
            found.field = f"a field of view of {_millimetres(sizes * scan.shape)}"
            if input_format.grid and not found.label_like:
                input_format.place(scan, sample, region)
        mask = sample.read_mask(scan)
        if mask is not None and (sample.kind != GOOD or mask.any()):
            found.coverage = float(mask.mean())
            if not mask.any():
                found.problem = f"{sample.name} has an empty mask: draw it, or move it to test/good"
    except UserError as error:
        found.problem = str(error)
    return found


def _millimetres(sides: np.ndarray) -> str:
    """Lengths along slices, rows and columns, in the order of `describe_shape`."""
    return "x".join(f"{side:.4g}" for side in sides[::-1]) + " mm"


def _are_continuous_tone(samples: Sequence[Sample]) -> bool:
    """Whether most of a few samples are. Blank and unreadable ones have no say."""
    votes: Counter[bool] = Counter()
    for sample in samples[:: 1 + len(samples) // (4 * _IMAGES_TO_CONFIRM)]:
        try:
            scan = sample.read()
        except UserError:
            continue
        if not masks.is_blank(scan):
            votes[masks.is_continuous_tone(scan)] += 1
        if abs(votes[True] - votes[False]) >= 3 or votes.total() == _IMAGES_TO_CONFIRM:
            break
    return votes[True] > votes[False]


def _stray_labels(names: Sequence[str]) -> str:
    others = f", as do {len(names) - 1} more such as {names[-1]}" if len(names) > 1 else ""
    return (
        f"{names[0]} looks like a mask or label image among the real ones{others}: "
        f"move masks to ground_truth/<kind>, or {TABLE_ADVICE}"
    )


def _is_copy(a: Sample, b: Sample) -> bool:
    """Whether two files have the same bytes. Blank slices are alike without being copies."""
    try:
        same = epath.Path(a.source).read_bytes() == epath.Path(b.source).read_bytes()
        return same and bool(np.ptp(a.read().pixels))
    except UserError:
        return False


def _leak(name: str, original: str) -> str:
    return f"{name} is the same image as {original}, which flatters the results: remove one"
