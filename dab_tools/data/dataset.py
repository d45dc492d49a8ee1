"""From a dataset directory in any format to a training split and an evaluation split."""

import gc
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dab_detr import InputError
from dab_tools.data.annotations import CleanSplit, clean_split
from dab_tools.data.files import SPLITS, parse_split_name, resolve_path_argument
from dab_tools.data.formats.coco import CocoReader, is_coco_file
from dab_tools.data.formats.declarations import CONFIG_SUFFIXES, find_configs, find_image_sets
from dab_tools.data.formats.per_image import PerImageReader, detect_formats
from dab_tools.data.images import report_unreadable
from dab_tools.data.inventory import Inventory
from dab_tools.data.raw import RawSplit
from dab_tools.data.records import Split
from dab_tools.data.report import build_report, log_report
from dab_tools.data.splits import find_copies, log_augmented_copies, make_auto_split, remove_overlap
from dab_tools.utils.console import format_examples, log_message

Reader = CocoReader | PerImageReader

EMPTY_SPLIT = RawSplit("", [], {})


def read_dataset(
    path: str | Path,
    split: str = "val",
    both: bool = True,
    train_json: str = "",
    val_json: str = "",
    images: str = "",
    white: float = 0,
    masks: bool = False,
) -> tuple[Split, Split]:
    """Return the training split and `split` of a COCO, YOLO or VOC dataset.

    path: the dataset's directory, or its data.yaml or Darknet .data file
    split: "val", "test", or "train" to evaluate on the training images
    both: if False, the training split is read only if `split` is derived from it
    train_json, val_json: the COCO files of the training split and of `split`
    images: the directory of the images, if it is not `path`
    white: the white level of grayscale images with more than 8 bits; 0 estimates it
    masks: if True, every box needs a segmentation, which the records keep
    """
    if split not in SPLITS:
        raise InputError(f"split must be one of {', '.join(SPLITS)}, got {split!r}.")
    with pause_garbage_collection():
        inventory, config_path = open_dataset(path, images)
        json_paths = {"train": train_json, "test" if split == "test" else "val": val_json}
        reader = choose_reader(inventory, config_path, split, json_paths, masks)
        raw_splits = read_raw_splits(reader, split, both)
        train, evaluated = (clean_split(raw, inventory, masks) for raw in raw_splits)
        inventory.raise_errors()
        paths = list_images(reader, is_training=bool(train.records))
        format_name = reader.format_name
        del reader, raw_splits  # which hold every annotation

    if split == "test" and not evaluated.records:
        raise InputError(f"Found no images for --split test in {inventory.root}.")
    if train.records and not train.is_annotated:
        raise InputError(f"The training split of {inventory.root} has no boxes.")
    if not train.records and not evaluated.records:
        raise InputError(
            f"Found no labels in {inventory.root}. Expected COCO JSON, or YOLO .txt or VOC .xml "
            "files named after their images. If they are elsewhere, pass --train-json or --images."
        )

    if train.records:
        train, evaluated, has_overlap = make_disjoint(train, evaluated, split, paths, inventory)
    else:
        has_overlap = check_overlap(split, paths, inventory)
    if not white and (white := max(train.white, evaluated.white)):
        log_message(f"Grayscale images have more than 8 bits. The white level is {white:g}.")
    train_set = build_split(train, "training", inventory, white)
    eval_set = build_split(evaluated, split, inventory, white)
    eval_set.is_training_data = has_overlap

    loaded = {split: eval_set} | ({"train": train_set} if train.records else {})
    train_set.report = eval_set.report = build_report(inventory, format_name, paths, loaded)
    log_report(eval_set.report, inventory, is_detailed=both)
    return train_set, eval_set


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """The collector would repeatedly traverse COCO's million annotations while they are built."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def open_dataset(path: str | Path, images: str) -> tuple[Inventory, str]:
    """Return the inventory, and the path of the config file if `path` is one."""
    root, config_path = resolve_path_argument(path), ""
    if os.path.isfile(root) and root.lower().endswith(CONFIG_SUFFIXES):
        root, config_path = os.path.dirname(root), root
    image_root = resolve_path_argument(images, root) if images else root
    if not os.path.isdir(root):
        raise InputError(
            f"{root} is a file, but --data needs a directory or a data.yaml. Unpack an archive "
            "first; pass a JSON file as --train-json or --val-json, and an image as --predict."
        )
    if not os.path.isdir(image_root):
        raise InputError(f"{image_root} is a file, but --images needs a directory.")
    return Inventory(root, image_root), config_path


def choose_reader(
    inventory: Inventory, config_path: str, split: str, json_paths: dict[str, str], masks: bool
) -> Reader:
    """If the directory has several formats, choose the one whose splits are declared."""
    if any(json_paths.values()):
        return CocoReader(inventory, split, json_paths, masks)
    if config_path:
        return PerImageReader(inventory, [config_path])

    config_paths = find_configs(inventory)
    coco_paths = filter(is_coco_file, inventory.get_files(".json"))  # lazy: the files are large
    if not detect_formats(inventory):
        if config_paths and not any(coco_paths):  # the config may refer to external directories
            return PerImageReader(inventory, config_paths)
        return CocoReader(inventory, split, json_paths, masks)

    names = map(inventory.get_name, coco_paths)
    coco_name = next((name for name in names if parse_split_name(name) in ("train", None)), None)
    if not coco_name:
        return PerImageReader(inventory, config_paths)
    if others := config_paths or find_image_sets(inventory):
        remedy = "pass the other as --data" if config_paths else "remove the JSON files"
        raise InputError(
            f"Both {coco_name} and {inventory.get_name(others[0])} describe this dataset. "
            f"Pass the first as --train-json, or {remedy}."
        )
    return CocoReader(inventory, split, json_paths, masks)


def read_raw_splits(reader: Reader, split: str, both: bool) -> tuple[RawSplit, RawSplit]:
    """Read the training split first where it is needed, because it sets the order of classes."""
    if split == "train":
        return reader.read_split("train"), EMPTY_SPLIT
    train = reader.read_split("train") if both else None
    evaluated = reader.read_split(split)
    if split == "val" and not evaluated.has_annotations():
        return train or reader.read_split("train"), EMPTY_SPLIT
    if evaluated.images and not evaluated.category_ids:  # unlabeled images name no classes
        category_ids = (train or reader.read_split("train")).category_ids
        evaluated = evaluated._replace(category_ids=category_ids)
    return train or EMPTY_SPLIT, evaluated


def list_images(reader: Reader, is_training: bool) -> dict[str, list[str]]:
    """Return the image paths of the splits that the check for disjointness needs."""
    if is_training:
        return {name: reader.list_images(name) for name in ("val", "test")}
    paths = defaultdict(list)
    for name in SPLITS:
        with suppress(InputError):  # evaluation does not need the other splits to be valid
            paths[name] = reader.list_images(name)
    return paths


def check_overlap(split: str, paths: dict[str, list[str]], inventory: Inventory) -> bool:
    """For evaluation alone: report copies, and return whether `split` has every training image."""
    copies = find_copies(paths["train"], paths[split])
    if names := sorted(map(inventory.get_name, copies)):
        log_message(
            f"{len(names):,} training images are identical to a {split} image, which raises the "
            f"AP of a model that was trained on them: {format_examples(names)}"
        )
    return bool(paths["train"]) and copies.union(paths[split]).issuperset(paths["train"])


def make_disjoint(
    train: CleanSplit,
    evaluated: CleanSplit,
    split: str,
    paths: dict[str, list[str]],
    inventory: Inventory,
) -> tuple[CleanSplit, CleanSplit, bool]:
    """Make the splits disjoint. Also return whether `split` consists of training images."""
    if split == "val" and not evaluated.records:
        inventory.skipped |= dict.fromkeys(paths.pop("val"), "in a val split without annotations")
    is_training_data = split == "train"
    for name, images in paths.items():
        remaining = remove_overlap(train.records, images, name, inventory)
        if any(record.has_boxes() for record in remaining):
            train = train._replace(records=remaining)
        else:
            log_message(f"The {name} split contains all training images that have boxes.")
            is_training_data |= name == split

    if is_training_data:
        log_message("Evaluating on training images: the AP does not measure generalization.")
    elif evaluated.records:
        log_augmented_copies(train.records, evaluated.records)
    else:
        train_records, val_records = make_auto_split(train.records, inventory)
        log_message(f"There is no validation split: {len(val_records):,} images chosen by name.")
        evaluated = train._replace(records=val_records)
        train = train._replace(records=train_records)
    return train, train if split == "train" else evaluated, is_training_data


def build_split(source: CleanSplit, name: str, inventory: Inventory, white: float) -> Split:
    records = []
    errors = []
    for record in source.records:
        if error := source.unreadable.get(record.path):
            errors.append(error)
            inventory.skipped[record.path] = "unreadable"
        else:
            records.append(record._replace(white=white) if white else record)
    report_unreadable(errors, len(source.records), f"the {name} split")
    classes = list(inventory.classes)
    return Split(records, classes, source.category_ids, len(errors), white, source.is_annotated)
