"""Telling the masks in a folder from its images, and giving each image its own."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from etils import epath

from jax_anomaly.data import discovery, masks
from jax_anomaly.data.layouts import names
from jax_anomaly.data.samples import GOOD, Sample
from jax_anomaly.errors import UserError

_FILES_TO_CONFIRM = 5


def separate(root: epath.Path, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """The images among `files`, and those that lie in a folder of masks.

    A defect may be called `label` or `solder_mask`, so only `ground_truth` is taken on trust.
    """
    suspects = defaultdict(list)
    for name in files:
        folders = name.split("/")[:-1]
        depth = next((i for i, part in enumerate(folders, 1) if names.mentions_masks(part)), 0)
        if depth:
            suspects[tuple(folders[:depth])].append(name)
    found: set[str] = set()
    for folder, inside in suspects.items():
        if names.is_ground_truth(folder[-1]) or _are_masks(root, inside, files):
            found.update(inside)
    return [name for name in files if name not in found], sorted(found)


def refuse_stray_masks(root: epath.Path, files: Sequence[str]) -> None:
    """Refuse masks that lie beside their images, as `X_seg.nii.gz` or as `X.png` by `X.jpg`."""
    keys = Counter(map(names.key, files))
    suspects = defaultdict(list)  # by the words of the name, so that each sort is looked at
    for name in files:
        key, stem = names.key(name), posixpath.basename(names.key(name))
        if key.endswith("_mask") and key.removesuffix("_mask") in keys:
            raise _stray(root, name)
        if names.mentions_masks(stem):
            suspects[" ".join(filter(names.mentions_masks, names.words(stem)))].append(name)
        elif keys[key] > 1:
            suspects[discovery.suffix(name)].append(name)
    for alike in suspects.values():
        if len(alike) < len(files) and _are_masks(root, alike, files):
            raise _stray(root, alike[0])


def with_masks(root: epath.Path, samples: list[Sample], mask_files: Sequence[str]) -> list[Sample]:
    """The test samples, each defective one with its mask or with the reason why it has none.

    A mask has its image's path, apart from folders such as `test`, `images` and `masks`. It may
    also be a folder of masks with the image's name, as in MVTec LOCO.
    """
    by_key, by_folder = defaultdict(list), defaultdict(list)
    for name in mask_files:
        by_key[_key(name)].append(name)
        by_folder[posixpath.dirname(_key(name))].append(name)
    by_bare_key: dict[str, list[str]] = defaultdict(list)
    for key, files in by_key.items():
        if names.without_mask_word(key) != key:
            by_bare_key[names.without_mask_word(key)] += files
    defects = [sample for sample in samples if sample.kind != GOOD]
    stems = Counter(posixpath.basename(_key(sample.name)) for sample in defects)
    masks_folder = posixpath.commonpath([posixpath.dirname(name) for name in mask_files] or [""])
    expected_in = _up_to_masks(masks_folder) or "ground_truth"

    def paired(sample: Sample) -> Sample:
        key = _key(sample.name)
        stem = posixpath.basename(key)
        keys = [key, stem] if stems[stem] == 1 else [key]  # masks need no folder for their kind
        found = next((m for k in keys if (m := by_bare_key.get(k) or by_key.get(k))), [])
        if len(found) == 1:
            return replace(sample, mask=f"{root}/{found[0]}")
        if found:
            problem = f"{sample.name} has several masks: keep one of {', '.join(found)}"
        elif key in by_folder:
            return replace(sample, mask=tuple(f"{root}/{name}" for name in by_folder[key]))
        else:
            inner = discovery.stem(sample.name).split("/")
            base = "/".join([expected_in, *(part for part in inner if not _says_nothing(part))])
            ending = ".nii.gz" if sample.is_volume else ".png"
            problem = f"{sample.name} has no mask: expected {base}_mask{ending} or {base}{ending}"
        return replace(sample, mask_problem=problem)

    result = [s if s.kind == GOOD or s.mask_problem else paired(s) for s in samples]
    declared = any(map(names.is_ground_truth, "/".join(mask_files).split("/")))
    # Masks that fit no image are something else, such as regions to ignore.
    return result if declared or any(sample.mask for sample in result) else samples


def _key(name: str) -> str:
    """The part of a path that an image and its mask have in common."""
    *folders, stem = names.key(name).split("/")
    kept = [part for part in folders if not (_says_nothing(part) or _only_says_masks(part))]
    return "/".join([*kept, stem])


def _says_nothing(folder: str) -> bool:
    return names.is_wrapper(folder) or names.split_of(folder) == "test"


def _only_says_masks(folder: str) -> bool:
    """True of `masks` and `anomaly_mask`, but not of a defect such as `missing_label`."""
    others = [word for word in names.words(folder) if not names.mentions_masks(word)]
    plain = all(names.is_bad(word) or _says_nothing(word) or word == "ground" for word in others)
    return names.mentions_masks(folder) and plain


def _up_to_masks(folder: str) -> str:
    while folder and not _only_says_masks(posixpath.basename(folder)):
        folder = posixpath.dirname(folder)
    return folder


def _are_masks(root: epath.Path, suspects: Sequence[str], files: Sequence[str]) -> bool:
    """Whether a few of the suspects show them to be masks, in a set that is not all like that."""
    if not _mostly_masks(root, suspects):
        return False
    others = sorted(set(files) - set(suspects))
    mentioned = [name for name in others if not names.mentions_masks(name)]
    named_as_masks = all(_is_named_mask(name) for name in suspects)
    return named_as_masks or not _mostly_masks(root, mentioned or others)


def _is_named_mask(name: str) -> bool:
    return any(part.casefold() in ("mask", "masks") for part in name.split("/")[:-1])


def _mostly_masks(root: epath.Path, files: Sequence[str]) -> bool:
    votes = []
    for name in files[:: 1 + len(files) // (_FILES_TO_CONFIRM + 1)]:
        try:
            scan = Sample(name, f"{root}/{name}").read()
        except UserError:  # reported when the set is read
            continue
        votes.append(masks.looks_like_labels(scan) or masks.is_blank(scan))
    return 2 * sum(votes) > len(votes)


def _stray(root: epath.Path, name: str) -> UserError:
    return UserError(
        f"{root}/{name} looks like a mask: keep those in ground_truth/<kind>, "
        f"or {names.TABLE_ADVICE}"
    )
