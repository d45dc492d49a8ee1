"""Assigning images to splits where the labels do not, and keeping the splits disjoint."""

__lazy_modules__ = ["scipy.cluster.hierarchy"]

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

from scipy.cluster.hierarchy import DisjointSet

from dab_detr import InputError
from dab_tools.data.files import SPLIT_WORD, TRAINVAL, normalize_path_key, parse_split_name
from dab_tools.data.inventory import Inventory
from dab_tools.data.records import Record, compute_image_key
from dab_tools.utils.console import format_examples, log_message

Group = list[Record]

VAL_FRACTION = 1 / 5  # of a dataset that has no validation split
MIN_VAL_FRACTION = VAL_FRACTION / 2  # of the images that have boxes
ROBOFLOW_COPY = re.compile(r"(.+?)\.rf\..")  # NAME.rf.HASH.jpg, an augmented copy of NAME
UNKNOWN_ROLE = "in a directory that names no split, beside a train directory"


def split_by_directory(paths: list[str]) -> dict[str | None, list[str]]:
    """Group images by the split that their directory names, or under None if it is unknown."""
    splits = dict.fromkeys(map(os.path.dirname, paths))
    # A directory that contains all of the images is the dataset's name, as in blood_test/.
    common_length = len(os.path.commonpath(splits)) if paths else 0
    for directory in splits:
        names = TRAINVAL.sub("train", directory[common_length:]).split(os.sep)
        # The outermost exact name decides: in test/train/, the second is a class of vehicles.
        exact = [name for name in names if SPLIT_WORD.fullmatch(name.lower())]
        splits[directory] = parse_split_name(exact[0] if exact else "/".join(names))

    if len(set(splits.values())) == 1:
        return defaultdict(list, {"train": paths})
    default = None if "train" in splits.values() else "train"
    groups = defaultdict(list)
    for path in paths:
        groups[splits[os.path.dirname(path)] or default].append(path)
    return groups


# ---- Copies ----


def group_by(paths: Iterable[str], get_key: Callable[[str], Hashable]) -> list[list[str]]:
    """Return the groups of two or more paths that have the same key."""
    groups = defaultdict(list)
    for path in paths:
        with suppress(OSError):  # an unreadable image is reported elsewhere
            groups[get_key(path)].append(path)
    return [group for group in groups.values() if len(group) > 1]


def compute_digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def group_identical_files(first: set[str], second: set[str]) -> list[list[str]]:
    """Return the groups of byte-identical files that have a member in both sets."""
    groups = [sorted(first | second)] if first and second else []
    for get_key in (os.path.getsize, compute_image_key, compute_digest):  # cheapest first
        groups = [
            group
            for candidates in groups
            for group in group_by(candidates, get_key)
            if not first.isdisjoint(group) and not second.isdisjoint(group)
        ]
    return groups


def get_source_name(path: str) -> str:
    """Return the name of the image that Roboflow augmented, or else `path`."""
    match = ROBOFLOW_COPY.match(os.path.basename(path)) if ".rf." in path else None
    return match[1] if match else path


# ---- Disjointness ----


def find_copies(paths: Iterable[str], others: Iterable[str]) -> set[str]:
    """Return the `paths` that are not in `others`, but are byte-identical to a file in it."""
    targets = set(others)
    candidates = set(paths) - targets
    return candidates & {p for group in group_identical_files(candidates, targets) for p in group}


def remove_overlap(train: Group, paths: list[str], split: str, inventory: Inventory) -> Group:
    """Return `train` without the images of `split` and their copies, which may leave no boxes."""
    # Identical images without boxes, such as blank frames, cannot raise the AP.
    copies = find_copies((record.path for record in train if record.has_boxes()), paths)
    inventory.skipped |= dict.fromkeys(copies, f"training images identical to a {split} image")
    shared = {record.path for record in train}.intersection(paths)
    remaining = [r for r in train if r.path not in shared and r.path not in copies]
    if shared and has_boxes(remaining):
        log_message(f"{len(shared):,} listed training images are in {split}, and only used there.")
    return remaining


def log_augmented_copies(train: Group, evaluated: Group) -> None:
    """Names do not prove that two files are copies, so these images are only reported."""
    sources = {get_source_name(record.path) for record in train}
    names = [os.path.basename(r.path) for r in evaluated if get_source_name(r.path) in sources]
    if names:
        log_message(
            f"{len(names):,} of {len(evaluated):,} evaluation images are named like Roboflow "
            f"copies of training images, which would raise the AP: {format_examples(names)}"
        )


# ---- The automatic validation split ----


def make_auto_split(records: list[Record], inventory: Inventory) -> tuple[Group, Group]:
    """Rank the images by a hash of their paths, so that adding one moves at most one other."""

    def get_rank(record: Record) -> list[bytes]:
        parts = normalize_path_key(inventory.get_image_id(record.path)).split("/")
        return [hashlib.sha256(ascii(part).encode()).digest() for part in reversed(parts)]

    paths = {record.path for record in records}
    copies = DisjointSet(paths)
    for first, *others in group_identical_files(paths, paths) + group_by(paths, get_source_name):
        for other in others:
            copies.merge(first, other)

    ranked = sorted(records, key=get_rank)
    groups = defaultdict(list)  # an image and its copies stay in one split
    for record in ranked:
        groups[copies[record.path]].append(record)
    val = {record.path for group in select_val_groups(list(groups.values())) for record in group}
    return [r for r in ranked if r.path not in val], [r for r in ranked if r.path in val]


def has_boxes(group: Group) -> bool:
    return any(record.has_boxes() for record in group)


def select_val_groups(groups: list[Group]) -> list[Group]:
    with_boxes = [group for group in groups if has_boxes(group)]
    if len(with_boxes) < 2:
        raise InputError(
            "Only one distinct image has boxes, so no validation split can be made. Label more "
            "images, or pass --split train to train and evaluate on the same ones."
        )
    selected = take_val_fraction(groups)
    if MIN_VAL_FRACTION * len(with_boxes) <= sum(map(has_boxes, selected)) < len(with_boxes):
        return selected
    # One side has too few images with boxes, so stratify.
    without_boxes = [group for group in groups if not has_boxes(group)]
    return take_val_fraction(with_boxes) + take_val_fraction(without_boxes)


def take_val_fraction(groups: list[Group]) -> list[Group]:
    """Return the first groups that hold VAL_FRACTION of the images, but never all groups."""
    remaining_count = math.ceil(VAL_FRACTION * sum(map(len, groups)))
    selected = []
    for group in groups[:-1]:
        if remaining_count <= 0:
            break
        selected.append(group)
        remaining_count -= len(group)
    return selected
