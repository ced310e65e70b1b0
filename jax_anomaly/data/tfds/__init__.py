"""TFDS data sets, read and written without TensorFlow."""

import io
import itertools
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jax_anomaly.data import decode, formats, masks
from jax_anomaly.data.samples import GOOD, Sample, open_files
from jax_anomaly.data.tfds import listing
from jax_anomaly.errors import UserError, reason
from jax_anomaly.runtime import paths
from jax_anomaly.runtime.prefetch import ahead

PREFIX = "tfds:"
INFO = "dataset_info.json"
SHARD_BYTES = 2**28
_SPLITS = {
    "train": ("train",),
    "val": ("validation", "val"),
    "test": ("test",),
    "bad": ("validation_defects",),
}
_FILES = ("image", "mask", "region")  # the features that hold a file's bytes
_DESCRIPTION = "Images for anomaly detection, written by jax-anomaly."
_SEVERAL = ".zip"  # the format of several channels or masks in one feature
_ANY_PICTURE = ".png"  # Pillow goes by a picture's content, whatever its name says


def read(location: str) -> tuple[dict[str, list[Sample]], str]:
    """The samples of each part of a `Dataset`, and the `data.masks` they were prepared with.

    `location` is `tfds:NAME` or a prepared folder.
    """
    tfds = _tfds()
    try:
        by_name = location.startswith(PREFIX)
        builder = _named(tfds, location) if by_name else tfds.builder_from_directory(location)
        found = {
            part: next((name for name in names if name in builder.info.splits), None)
            for part, names in _SPLITS.items()
        }
        parts: dict[str, list[Sample]] = {part: [] for part in _SPLITS}
        rule = masks.AUTO
        for part, name in found.items():
            if name:
                parts[part], rule = _samples(tfds, builder, name)
        return parts, rule
    except UserError:
        raise
    except Exception as error:  # TFDS and builders' own code raise many kinds
        if "tensorflow" in str(error).lower() and isinstance(error, ImportError):
            raise UserError(
                f'{location} needs TensorFlow to be prepared: pip install ".[tfds-catalogue]"'
            ) from error
        raise UserError(
            f"{location} cannot be opened ({reason(error)}): "
            "check the name, and that it is prepared in the array_record format"
        ) from error


def write(
    parts: dict[str, list[Sample]], folder: Path, progress: Callable[[Iterator, int], Iterator]
) -> None:
    """Store each file's own bytes, so that nothing is lost and the same decoder reads them.

    DICOM and MGH are stored as their values and geometry alone, since a header may name a patient.
    """
    tfds = _tfds()
    from array_record.python.array_record_module import ArrayRecordWriter

    everything = [sample for samples in parts.values() for sample in samples]
    rule = next((s.mask_set.setting for s in everything if s.mask_set), masks.AUTO)
    files, texts = ["image", "mask"], ["name", "kind"]
    if any(sample.region is not None for sample in everything):
        files.append("region")
    if any(sample.subject for sample in everything):
        texts.append("subject")
    if any(sample.channel_names for sample in everything):
        texts.append("channel_names")
    if rule != masks.AUTO:
        texts.append("mask_rule")
    fields = dict.fromkeys([*texts, *(f"{key}_format" for key in files)], tfds.features.Text())
    fields |= dict.fromkeys(files, tfds.features.Tensor(shape=(), dtype=np.str_))
    if any(sample.label is not None for sample in everything):
        fields["label"] = tfds.features.Scalar(np.int64)
    if any(sample.is_volume for sample in everything):
        fields["volume"] = tfds.features.Scalar(np.int64)
    features = tfds.features.FeaturesDict(fields)

    def serialised(sample: Sample) -> tuple[bytes, listing.Row]:
        scan = sample.read()  # a damaged file or mask is refused now, and not on a pod
        if sample.mask is not None or sample.mask_problem:
            sample.read_mask(scan)
        sample.read_region(scan)
        example: dict[str, Any] = {
            "name": sample.name,
            "kind": sample.kind,
            "label": -1 if sample.label is None else sample.label,
            "subject": sample.subject or "",
            "channel_names": ",".join(sample.channel_names),
            "mask_rule": rule,
            "volume": int(sample.is_volume),
        }
        sources = {"image": sample.source, "mask": sample.mask, "region": sample.region}
        for key, source in sources.items():
            example[f"{key}_format"], example[key] = _encoded(source)
        row = {key: example[key] for key in fields if key not in _FILES}
        return features.serialize_example({key: example[key] for key in fields}), row

    records = progress(ahead(serialised, everything, lambda made: len(made[0])), len(everything))
    splits, rows = [], defaultdict(list)
    for part, samples in parts.items():
        name, total = _SPLITS[part][0], 0
        lengths: list[int] = []
        while sum(lengths) < len(samples):
            writer = ArrayRecordWriter(str(folder / str(len(lengths))), "group_size:1,uncompressed")
            count = size = 0
            for record, row in itertools.islice(records, len(samples) - sum(lengths)):
                writer.write(record)
                rows[name].append(row)
                count, size = count + 1, size + len(record)
                if size >= SHARD_BYTES:
                    break
            writer.close()
            lengths.append(count)
            total += size
        for shard in range(len(lengths)):
            ending = f"{shard:05d}-of-{len(lengths):05d}"
            os.rename(folder / str(shard), folder / f"images-{name}.array_record-{ending}")
        if samples:
            splits.append(tfds.core.SplitInfo(name, lengths, total))
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features=features,
        split_infos=splits,
        description=_DESCRIPTION,
        check_data=False,
    )
    for name, listed in rows.items():
        listing.write(folder, name, listed)


def _tfds() -> Any:
    try:
        import tensorflow_datasets
    except ImportError:
        raise UserError('TFDS data sets need an extra: pip install ".[tfds]"') from None
    return tensorflow_datasets


def _named(tfds: Any, location: str) -> Any:
    """The builder of `tfds:NAME`, prepared now if it has not been."""
    name, visibility = location.removeprefix(PREFIX), tfds.core.visibility
    # Looking among community data sets would go to the network.
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
        try:
            return tfds.core.read_only_builder.builder_from_files(name)
        except tfds.core.DatasetNotFoundError:
            builder = tfds.builder(name, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder


def _samples(tfds: Any, builder: Any, split: str) -> tuple[list[Sample], str]:
    """A split's samples, and the `data.masks` that they were prepared with."""
    features = builder.info.features
    ours = builder.info.description == _DESCRIPTION
    pictures = [key for key in features.keys() if isinstance(features[key], tfds.features.Image)]  # noqa: SIM118
    if "image" not in features and len(pictures) != 1:
        raise UserError(
            f"{builder.name} has no feature named image: it has {list(features.keys())}"
        )
    image = "image" if "image" in features else pictures[0]
    source = builder.as_data_source(
        split, decoders=dict.fromkeys(pictures, tfds.decode.SkipDecoding())
    )

    def stored(index: int, key: str, suffix: str) -> Any:
        value = source[index][key]
        value = value.item() if isinstance(value, np.ndarray) and not value.shape else value
        if not isinstance(value, bytes):
            return np.asarray(value)
        return _decoded(suffix, value)

    def described(index: int, row: listing.Row) -> Sample:
        def file(key: str) -> Callable[[], Any] | None:
            suffix = row.get(f"{key}_format")
            return partial(stored, index, key, suffix) if suffix else None

        name, label = row.get("name", f"{split}[{index}]"), row.get("label")
        return Sample(
            name,
            file("image") or partial(stored, index, image, _ANY_PICTURE),
            row.get("kind", GOOD),
            file("mask"),
            label=label if isinstance(label, int) and label >= 0 else None,
            subject=row.get("subject") or None,
            region=file("region"),
            channel_names=tuple(filter(None, row.get("channel_names", "").split(","))),
            known_volume=bool(row.get("volume", formats.format_of(name) is formats.NIFTI)),
        )

    wanted = set(features.keys()).difference(_FILES) if ours else {"label"} & set(features.keys())
    rows = listing.rows(builder.info.splits[split], source, sorted(wanted))
    rule = rows[0].get("mask_rule", masks.AUTO) if rows else masks.AUTO
    return [described(index, row) for index, row in enumerate(rows)], rule


def _encoded(source: Any) -> tuple[str, bytes]:
    """The format, as a suffix, and the bytes of a sample's image, mask or region."""
    if source is None:
        return "", b""
    files, stream = open_files(source), io.BytesIO()
    if len(files) > 1:
        with zipfile.ZipFile(stream, "w") as archive:
            for number, (suffix, content) in enumerate(map(_encoded, files)):
                archive.writestr(zipfile.ZipInfo(f"{number}{suffix}"), content)
        return _SEVERAL, stream.getvalue()
    (file,) = files
    if formats.format_for(file) in (formats.DICOM, formats.MGH):
        scan = decode.read(file, str(file))
        if not scan.geometry:
            return _encoded(scan.pixels[0])
        voxels = scan.pixels[..., 0]
        if scan.missing is not None:
            voxels = np.where(scan.missing, np.nan, voxels)
        return ".nii.gz", scan.geometry.encode(scan.as_stored(voxels))
    if isinstance(file, np.ndarray):
        np.save(stream, file)
        return ".npy", stream.getvalue()
    known = (
        end for end in formats.format_of(file.name).suffixes if file.name.lower().endswith(end)
    )
    return next(known, _ANY_PICTURE), file.read_bytes()


def _decoded(suffix: str, content: bytes) -> Any:
    """The file, array or tuple of them that `_encoded` was given."""
    if suffix == _SEVERAL:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.namelist()
            return tuple(_decoded(name[name.index(".") :], archive.read(name)) for name in members)
    return np.load(io.BytesIO(content)) if suffix == ".npy" else paths.Blob(suffix, content)
