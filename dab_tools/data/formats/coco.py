"""COCO JSON: one file for each split lists its images, categories and annotations."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dab_detr import InputError, wrap_errors
from dab_tools.data.files import (
    NOT_UTF8,
    get_image_suffix,
    is_inside,
    parse_split_name,
    read_bytes,
    read_bytes_without_nulls,
    resolve_path_argument,
)
from dab_tools.data.inventory import MISSING, Inventory
from dab_tools.data.raw import (
    HAS_ANGLE,
    AnnotationError,
    RawAnnotation,
    RawImage,
    RawSplit,
    compute_bounding_box,
    normalize_class_name,
)
from dab_tools.data.records import Id, JsonObject
from dab_tools.data.splits import UNKNOWN_ROLE, split_by_directory
from dab_tools.utils.console import format_examples, log_message

SECTIONS = ("images", "annotations", "categories")
OFFICIAL_NAME = re.compile(r"instances_(train|val)2017\.json")
EMPTY_BOXES: tuple[object, ...] = (None, [], [0, 0, 0, 0])
ROTATED_BOX_LENGTH = 5
STRUCTURE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


class CocoFile(NamedTuple):
    path: str
    images: list[JsonObject]
    annotations: list[JsonObject]
    categories: list[JsonObject]
    matches: list[list[str]]  # for each image: one path, none, or two that differ


def find_sections(path: str) -> set[str]:
    """Return the COCO sections that a file mentions, without parsing it."""
    content = read_bytes_without_nulls(path)
    return {name for name in SECTIONS if re.search(rb'"%b"\s*:\s*\[' % name.encode(), content)}


def is_coco_file(path: str) -> bool:
    return find_sections(path) == set(SECTIONS)


def parse_file(path: str, masks: bool) -> JsonObject | None:
    """Return None for any other kind of JSON, such as a log or a list of detections."""

    def drop_segmentation(entry: JsonObject) -> JsonObject:
        """COCO's polygons would take gigabytes, so keep only those that are needed."""
        segmentation = entry.pop("segmentation", None)
        if isinstance(segmentation, dict):
            entry["is_rle"] = True
        if segmentation and (masks or entry.get("bbox") in EMPTY_BOXES):
            entry["segmentation"] = segmentation
        return entry

    content = read_bytes(path)
    try:
        data = json.loads(content, object_hook=drop_segmentation)
    except (ValueError, RecursionError) as error:
        if not content and parse_split_name(os.path.basename(path)):
            raise InputError(f"{path} is empty.") from error
        if not find_sections(path):
            return None
        if isinstance(error, UnicodeDecodeError) and error.end < len(content):
            raise InputError(f"{path}: {NOT_UTF8}.") from error
        raise InputError(f"{path} is truncated or is not valid JSON: {error}.") from error
    if not isinstance(data, dict) or not isinstance(data.get("images"), list):
        return None
    if not isinstance(data.get("categories"), list):
        if isinstance(data.get("annotations"), list) and b'"bbox"' in content:
            raise InputError(f"{path} has no list of categories.")
        return None
    return data


class CocoReader:
    format_name = "COCO JSON"

    def __init__(
        self, inventory: Inventory, split: str, arguments: dict[str, str], masks: bool
    ) -> None:
        """`split` is the evaluation split, and `arguments` has the files chosen by the user."""
        self.inventory = inventory
        self.masks = masks
        self.loaded: dict[str, CocoFile | None] = {}
        self.chosen = {
            name: resolve_path_argument(path, inventory.root)
            for name, path in arguments.items()
            if path
        }

        paths = {os.path.realpath(path): path for path in inventory.get_files(".json")}
        for path in self.chosen.values():
            paths.pop(os.path.realpath(path), None)
        self.candidates = defaultdict(list)
        for path in paths.values():
            self.candidates[parse_split_name(inventory.get_name(path))].append(path)
        # In a dataset's only file, "test" may be the subject, as in blood_test.json.
        others = (path for name in ("val", "train", None) for path in self.candidates[name])
        has_test_name = self.candidates["test"] and split != "test" and not self.chosen
        if has_test_name and not any(map(is_coco_file, others)):
            self.candidates[None] += self.candidates.pop("test")

    def list_images(self, split: str) -> list[str]:
        """Return the split's images that exist, without validating its annotations."""
        # Listing train2017/ avoids parsing 450 MB of annotations that evaluation does not need.
        directory = os.path.join(self.inventory.image_root, "train2017")
        if split == "train" and split not in self.chosen and os.path.isdir(directory):
            return [path for path in self.inventory.images if is_inside(path, directory)]
        if split == "train" or not (files := self.select_files(split)):
            return self.divide_training_file(split)
        self.inventory.declarations.update(file.path for file in files)
        return list(dict.fromkeys(paths[0] for file in files for paths in file.matches if paths))

    def read_split(self, split: str) -> RawSplit:
        file = self.select_file(split)
        if file and split == "val" and not file.annotations:
            if split in self.chosen:
                raise InputError(f"{file.path} has no boxes to evaluate against.")
            file = None
        paths = None
        if not file or split == "train":
            paths = set(self.divide_training_file(split))
            file = self.select_file("train") if paths or split == "train" else None
        if not file:
            return RawSplit("", [], {})

        name = self.inventory.get_name(file.path)
        self.inventory.declarations.add(file.path)
        with wrap_errors(file.path, *STRUCTURE_ERRORS):
            labels, category_ids = read_categories(file, name, self.inventory)
            images = read_images(file, name, self.inventory)
            read_annotations(file, name, images, labels, self.inventory)
        selected = [im for im in images.values() if im.path and (paths is None or im.path in paths)]
        return RawSplit(name, selected, category_ids)

    def divide_training_file(self, split: str) -> list[str]:
        """Return the images of `split` in the training file, which may list the whole dataset."""
        may_be_whole = self.candidates[None] or "train" in self.chosen
        file = self.select_file("train") if may_be_whole or split == "train" else None
        paths = [paths[0] for paths in file.matches if paths] if file else []
        if file and parse_split_name(self.inventory.get_name(file.path)) == "train":
            return paths if split == "train" else []
        groups = split_by_directory(paths)
        self.inventory.skipped |= dict.fromkeys(groups[None], UNKNOWN_ROLE)
        return groups[split]

    def select_file(self, split: str) -> CocoFile | None:
        files = self.select_files(split)
        if len(files) > 1:
            names = format_examples([self.inventory.get_name(file.path) for file in files], 5)
            flag = "--train-json" if split == "train" else "--val-json"
            raise InputError(
                f"{len(files)} files could be the {split} split: {names}. Pass {flag}."
            )
        return files[0] if files else None

    def select_files(self, split: str) -> list[CocoFile]:
        """Return the candidates. COCO's official names take precedence, and then instances_*."""
        if split in self.chosen:
            if file := self.load_file(self.chosen[split]):
                return [file]
            raise InputError(f"{self.chosen[split]} is not COCO JSON with {', '.join(SECTIONS)}.")
        for paths in (self.candidates[split], self.candidates[None] if split == "train" else []):
            instances = [path for path in paths if Path(path).name.lower().startswith("instances_")]
            official = [path for path in instances if OFFICIAL_NAME.fullmatch(Path(path).name)]
            depth = min((path.count(os.sep) for path in official), default=0)
            topmost = [path for path in official if path.count(os.sep) == depth]  # not a subset's
            for tier in (topmost, instances, paths):
                files = [file for path in tier if (file := self.load_file(path))]
                if files := [file for file in files if file.annotations or split != "train"]:
                    return files
        return []

    def load_file(self, path: str) -> CocoFile | None:
        if path not in self.loaded:
            data = parse_file(path, self.masks)
            with wrap_errors(path, *STRUCTURE_ERRORS):
                self.loaded[path] = self.match_images(path, data) if data else None
        return self.loaded[path]

    def match_images(self, path: str, data: JsonObject) -> CocoFile:
        inventory = self.inventory
        directory, file_name = os.path.split(path)
        has_image_root = inventory.image_root != inventory.root
        bases = [inventory.image_root if has_image_root else directory]
        if file_name.startswith("instances_"):  # annotations/instances_X.json describes X/
            parent = inventory.image_root if has_image_root else os.path.dirname(directory)
            subset = Path(file_name).stem.removeprefix("instances_")
            bases += [os.path.join(parent, subset), os.path.join(parent, "images", subset)]

        # Outside the dataset, a word in a distant parent directory does not name a split.
        name = os.path.join(*Path(path).parts[-2:]) if inventory.is_external(path) else path
        split = parse_split_name(inventory.get_name(name))
        matches = [
            inventory.find_as_written(name, bases, get_image_suffix(name))
            or inventory.relocate(name, split, get_image_suffix(name))
            for name in map(get_file_name, data["images"])
        ]
        annotations = data.get("annotations") or []
        return CocoFile(path, data["images"], annotations, data["categories"], matches)


def get_file_name(entry: JsonObject) -> str:
    """Return an image's path. A URL stands for the file that it ends in."""
    name = entry.get("file_name") or entry.get("coco_url") or entry.get("url") or entry["file_name"]
    if "?d=" in name:  # Label Studio's local storage
        return unquote(name.partition("?d=")[2])
    return unquote(name.partition("?")[0]) if "://" in name else name


def normalize_id(value: object) -> str:
    """7, 7.0 and "7" are the same id."""
    return str(value).removesuffix(".0")


def read_categories(
    file: CocoFile, source: str, inventory: Inventory
) -> tuple[dict[str, int], dict[str, Id]]:
    """Return the label of each category id, and the category id of each class name."""
    used_ids = {normalize_id(entry.get("category_id")) for entry in file.annotations}
    parents = {entry.get("supercategory") for entry in file.categories}
    labels: dict[str, int] = {}
    category_ids = {}
    for entry in file.categories:
        name, key = normalize_class_name(entry["name"]), normalize_id(entry["id"])
        if not name:
            inventory.add_error(source, "categories without a name", f"id {key}")
        # Roboflow lists an unused parent category. In COCO test-dev, every category is unused.
        if (
            name in parents
            and key not in used_ids
            and (used_ids or name != entry.get("supercategory"))
        ):
            continue
        category_ids[name] = entry["id"]
        if labels.setdefault(key, inventory.get_label(name)) != inventory.get_label(name):
            inventory.add_error(source, "categories with a duplicate id", f"id {key}")
    return labels, category_ids


def read_images(file: CocoFile, source: str, inventory: Inventory) -> dict[str, RawImage]:
    """Return the images by id. A missing image has an empty path."""
    images: dict[str, RawImage] = {}
    for entry, paths in zip(file.images, file.matches):
        inventory.check_unambiguous(source, paths)
        if not paths:
            inventory.add_error(source, MISSING, get_file_name(entry))
        size = int(float(entry.get("width") or 0)), int(float(entry.get("height") or 0))
        image = RawImage(entry["id"], paths[0] if len(paths) == 1 else "", size, [])
        if images.setdefault(normalize_id(image.id), image).path != image.path:
            inventory.add_error(source, "images with a duplicate id", f"id {image.id}")
    return images


def read_annotations(
    file: CocoFile,
    source: str,
    images: dict[str, RawImage],
    labels: dict[str, int],
    inventory: Inventory,
) -> None:
    clear_cvat_crowd_flags(file, source)
    for entry in file.annotations:
        image_id, category_id = entry.get("image_id"), entry.get("category_id")
        image = images.get(normalize_id(image_id))
        label = labels.get(normalize_id(category_id))
        if image is None:
            inventory.add_error(source, "annotations with an unlisted image_id", image_id)
        elif label is None:
            inventory.add_error(source, "annotations with an unlisted category_id", category_id)
        else:
            try:
                image.annotations.append(parse_annotation(entry, label))
            except AnnotationError as error:
                inventory.add_error(source, str(error), f"image_id {image_id}")
            except (ValueError, TypeError):
                inventory.add_error(source, "boxes that are not [x, y, width, height]", entry)


def clear_cvat_crowd_flags(file: CocoFile, source: str) -> None:
    """CVAT sets iscrowd on each RLE mask. Its files have "occluded" attributes or only crowds."""
    has_only_crowds = all(parse_flag(entry.get("iscrowd")) for entry in file.annotations)
    crowds = [e for e in file.annotations if "is_rle" in e and parse_flag(e.get("iscrowd"))]
    objects = [entry for entry in crowds if has_only_crowds or "occluded" in get_attributes(entry)]
    for entry in objects:
        entry["iscrowd"] = 0
    if objects:
        log_message(f"{source}: {len(objects):,} RLE masks with iscrowd=1 are read as objects.")


def parse_flag(value: object) -> bool:
    return bool(value) and str(value).lower() not in ("0", "false")


def get_attributes(entry: JsonObject) -> JsonObject:
    attributes = entry.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def parse_annotation(entry: JsonObject, label: int) -> RawAnnotation:
    bbox = entry.get("bbox") or [0, 0, 0, 0]
    segmentation = entry.get("segmentation")
    if segmentation and bbox in EMPTY_BOXES:
        if isinstance(segmentation, dict):
            raise AnnotationError("RLE masks without a bbox (export boxes or polygons)")
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        bbox = compute_bounding_box([float(value) for each in polygons for value in each] or [0, 0])
    angle = entry.get("angle") or entry.get("rotation")
    if len(bbox) == ROTATED_BOX_LENGTH or (isinstance(angle, int | float) and angle):
        raise AnnotationError(HAS_ANGLE)  # the file does not specify its unit or pivot
    x, y, w, h = map(float, bbox)
    is_crowd = parse_flag(entry.get("iscrowd")) or parse_flag(entry.get("ignore"))
    area = float(entry.get("area") or 0)
    rotation = float(get_attributes(entry).get("rotation") or 0)
    return RawAnnotation(x, y, w, h, label, is_crowd, False, area, rotation, segmentation)
