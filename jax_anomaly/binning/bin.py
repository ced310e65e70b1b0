"""`bin`: shrink noisy images, files or folders with a network trained on them alone."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jax_anomaly.binning import binner, blocks, files
from jax_anomaly.config import dotted
from jax_anomaly.data import discovery, formats
from jax_anomaly.data.formats import Stack, npy
from jax_anomaly.errors import UserError
from jax_anomaly.rendering import panels
from jax_anomaly.run.records import digest
from jax_anomaly.runtime import paths, progress
from jax_anomaly.runtime.encoding import png_bytes, printable
from jax_anomaly.runtime.outputs import results_folder

_PICTURED = 4  # files that the comparison shows
_EXAMINED = 16  # files that are looked at for warnings
_CORRELATED = (
    "has noise that looks correlated between pixels, as after JPEG or demosaicing, but this "
    "network has measured no such noise above the images' detail: expect little gain over the mean"
)
_CROP = 384  # of the input's pixels


def bin(
    images: Any,
    factor: int | None = None,
    workdir: paths.PathLike | None = None,
    overrides: dotted.Overrides = None,
    out: paths.PathLike | None = None,
) -> Any:
    """Bin by Noise2Noise, with one network for all the images. Types, units and means are kept.

    Args:
        images: an array of (h, w) or (h, w, c) or a stack of either; a file; a folder; or a list
            of arrays and files.
        factor: 2 or 4. The default is 2, or that of a saved network.
        workdir: keeps the network. If it has a finished one, that is applied and nothing trained.
        overrides: settings by dotted key.
        out: for a file or folder, where to write the result.

    Returns:
        An array for an array or a file, and a list of them for a list or a folder. With `out`, the
        paths of the result and of a picture that compares it with the plain mean.
    """
    is_path = isinstance(images, str | os.PathLike)
    if is_path and not os.fspath(images):
        raise UserError("the path is empty: give a file or a folder")
    if out is not None:
        if not is_path:
            raise UserError("`out` is for a file or a folder: save the returned array yourself")
        return bin_files(images, out, factor, workdir, overrides)
    if is_path and Path(images).expanduser().is_dir():
        images = [Path(images, name) for name in files.names_in(Path(images).expanduser())]
    several = isinstance(images, list | tuple)
    sources = [
        Path(one).expanduser() if isinstance(one, str | os.PathLike) else np.asarray(one)
        for one in (images if several else [images])
    ]
    opened = [
        formats.open_stack(one, str(one) if isinstance(one, Path) else f"array {index}")
        for index, one in enumerate(sources)
    ]
    with _run(factor, workdir, overrides) as (folder, config):
        for stack in opened:
            files.require_one_block(stack, config.data.factor)
        network, results = _network(opened, folder, config), []
        for source, stack in zip(sources, opened, strict=True):
            binned = np.stack([after for _, after in _binned(network, stack)])
            if isinstance(source, np.ndarray):
                results.append(binned.reshape(npy.smaller(source.shape, config.data.factor)))
            else:
                single = tuple(axis for axis in (0, 3) if binned.shape[axis] == 1)
                results.append(binned.squeeze(single))
    return results if several else results[0]


def bin_files(
    source: paths.PathLike,
    out: paths.PathLike,
    factor: int | None,
    workdir: paths.PathLike | None,
    overrides: dotted.Overrides,
) -> tuple[Path, Path]:
    """The paths of the binned file or folder and of its picture, once they are written.

    A folder's bad files are left out, and raise a `UserError` when the others have been written.
    """
    given, target, folder, inputs = files.destinations(source, out)
    if workdir and Path(paths.absolute(workdir)) == folder:
        raise UserError(f"{folder} cannot hold both the results and the run: change --workdir")
    # The picture's name tells whose results they are, and only the same inputs may replace them.
    present = [path for path in inputs.values() if path.exists()]
    stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in present]
    title = given.name if given.is_dir() else target.name
    picture = f"{title}.{digest(stamps)[:8]}{discovery.COMPARISON}"
    failures: list[str] = []
    rows: list[np.ndarray] = []

    @contextmanager
    def may_fail(draft: Path) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            draft.unlink(missing_ok=True)
            failures.append(str(error))
            if len(failures) == len(inputs):
                raise
            progress.note(printable(f"left out: {error}"))

    with (
        _run(factor, workdir, overrides) as (run, config),
        results_folder(folder, [picture, *inputs], map(str, inputs.values())) as staging,
    ):
        opened = {}
        for name, path in progress.counted(iter(inputs.items()), "checking", len(inputs)):
            with may_fail(staging / name):
                files.require_writable(folder / name)
                opened[name] = files.rehearsed(path, staging / name, config.data.factor)
        network = _network(list(opened.values()), run, config)
        total = sum(stack.shape[0] for stack in opened.values())
        with progress.bar(None, "binning", total, "image") as bar:

            def results(stack: Stack) -> Iterator[np.ndarray]:
                for index, (before, after) in enumerate(_binned(network, stack)):
                    if index == stack.shape[0] // 2 and len(rows) < _PICTURED:
                        rows.append(_side_by_side(before, after, config.data.factor))
                    bar.update()
                    yield after

            for name, stack in opened.items():
                with may_fail(staging / name):
                    stack.write(staging / name, results(stack), config.data.factor)
        (staging / picture).write_bytes(png_bytes(panels.column(rows)))
    if failures:
        raise UserError(
            f"{len(failures)} of {len(inputs)} files were left out, and the rest are in {folder}; "
            f"the first: {failures[0]}"
        )
    return target, folder / picture


@contextmanager
def _run(
    factor: int | None, workdir: paths.PathLike | None, overrides: dotted.Overrides
) -> Iterator[tuple[paths.PathLike, ConfigDict]]:
    """The run folder, which is temporary without a `workdir`, and its settings."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield workdir or scratch, binner.choose(workdir or scratch, factor, overrides)
        except (SystemExit, KeyboardInterrupt):
            advice = "" if workdir else ", and only --workdir resumes"
            progress.note(f"nothing was binned{advice}")
            raise


def _network(opened: Sequence[Stack], run: paths.PathLike, config: ConfigDict) -> binner.Binner:
    """The network for these stacks, trained if need be, with any warnings about them."""
    if not opened:
        raise UserError("there are no images to bin")
    sample = opened[:: math.ceil(len(opened) / _EXAMINED)]
    first_with = {stack.dropped: stack.name for stack in reversed(sample) if stack.dropped}
    for tags, name in first_with.items():
        progress.note(printable(f"warning: {name} has tags that are not kept: {', '.join(tags)}"))
    network = binner.obtain([part for stack in opened for part in _parts(stack)], run, config)
    if not network.config.data.correlation and (odd := _correlated(sample)):
        progress.note(printable(f"warning: {odd[0]} {_CORRELATED}"))
    return network


def _parts(stack: Stack) -> list[Stack]:
    """A stack's channels as the grey and colour stacks that the network takes, in order.

    Three channels are colour, and so are the first three of four. Any others are each grey.
    """
    *sides, channels = stack.shape
    if channels in (1, 3) or (stack.alpha and channels in (2, 4)):
        return [stack]

    def read(start: int, stop: int, indices: Sequence[int]) -> Iterator[np.ndarray]:
        return (image[..., start:stop] for image in stack.read(indices))

    spans = [(0, 3), (3, 4)] if channels == 4 else [(c, c + 1) for c in range(channels)]
    return [replace(stack, shape=(*sides, b - a), read=partial(read, a, b)) for a, b in spans]


def _binned(network: binner.Binner, stack: Stack) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each image of a stack as it was, and binned."""
    streams = [network(part, range(stack.shape[0])) for part in _parts(stack)]
    for pairs in zip(*streams, strict=True):
        before, after = zip(*pairs, strict=True)
        yield np.dstack(before), np.dstack(after)


def _correlated(sample: Sequence[Stack]) -> list[str]:
    """The names of the lossy files, or else of those that look correlated if most of them do."""
    if lossy := [stack.name for stack in sample if stack.lossy]:
        return lossy
    odd = [one.name for one in sample if blocks.looks_correlated(*one.read([one.shape[0] // 2]))]
    return odd if 2 * len(odd) > len(sample) else []


def _side_by_side(before: np.ndarray, after: np.ndarray, factor: int) -> np.ndarray:
    """A picture of the image's middle, its plain mean and the result, at one contrast."""
    h, w = (min(side, _CROP // factor) for side in after.shape[:2])
    colours = 3 if after.shape[2] > 2 else 1
    y, x = (len(after) - h) // 2, (after.shape[1] - w) // 2
    before = before[y * factor : (y + h) * factor, x * factor : (x + w) * factor].astype(np.float64)
    cells = {
        "input": before,
        "mean": blocks.mean_binned(before, factor),
        "Noise2Noise": after[y : y + h, x : x + w],
    }
    low, high = np.percentile(cells["mean"][..., :colours], [0.5, 99.5])
    side = max(_CROP // max(before.shape[:2]), 1) * max(before.shape[:2])
    scaled = {k: 2 * (v[..., :colours] - low) / (high - low or 1) - 1 for k, v in cells.items()}
    return panels.row({k: panels.enlarge(panels.colour(v), side) for k, v in scaled.items()})
