"""Formats with one label file per image, YOLO and VOC: pairing the files, and assigning splits."""

import os
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from functools import cache

from dab_detr import InputError
from dab_tools.data.files import (
    LABEL_SUFFIXES,
    SPLITS,
    are_identical,
    get_stem_key,
    normalize_path_key,
    parse_split_name,
    read_bytes_without_nulls,
)
from dab_tools.data.formats import voc, yolo
from dab_tools.data.formats.declarations import (
    EMPTY_CONFIG,
    find_image_sets,
    group_lists_by_split,
    locate_entry,
    read_config,
    read_image_list,
)
from dab_tools.data.images import is_prediction_output, is_tolerable
from dab_tools.data.inventory import MISSING, Inventory, is_searchable
from dab_tools.data.raw import RawSplit
from dab_tools.data.splits import UNKNOWN_ROLE, split_by_directory
from dab_tools.utils.console import format_examples, log_message

FORMATS = {yolo.SUFFIX: yolo, voc.SUFFIX: voc}
LABEL_DIRECTORIES = ("labels", "annotations")
IMAGE_DIRECTORIES = ("images", "jpegimages")
DATASET = "The dataset"  # as the source of an error


def detect_formats(inventory: Inventory) -> dict[str, str]:
    """Return one label file of each format that is present, by suffix."""
    examples = {}
    texts = inventory.get_files(yolo.SUFFIX)
    stems = set(map(get_stem_key, inventory.images)) if texts else set()
    candidates = {yolo.SUFFIX: (path for path in texts if get_stem_key(path) in stems)}
    for suffix, module in FORMATS.items():
        paths = candidates.get(suffix) or inventory.get_files(suffix)
        if example := next(filter(module.is_label_file, paths), None):
            examples[suffix] = example
    return examples


@cache
def replace_directory(path: str, old_names: tuple[str, ...], new_name: str) -> str | None:
    """Replace the last component of `path` that is one of `old_names`, if there is one."""
    parts = path.split(os.sep)
    for index in reversed(range(len(parts))):
        if parts[index].lower() in old_names:
            return os.sep.join([*parts[:index], new_name, *parts[index + 1 :]])
    return None


class PerImageReader:
    def __init__(self, inventory: Inventory, config_paths: list[str]) -> None:
        if len(config_paths) > 1:
            names = format_examples([*map(inventory.get_name, config_paths)])
            raise InputError(f"Several files describe this dataset: {names}. Pass one as --data.")
        self.inventory = inventory
        self.config = read_config(config_paths[0], inventory) if config_paths else EMPTY_CONFIG
        # These are errors only if their split is read.
        self.entry_errors: dict[str, InputError] = {}
        self.missing: dict[str, list[str]] = defaultdict(list)

        self.unknown_lists: list[str] = []
        declared = {split: self.read_entries(split) for split in self.config.entries}
        if "train" not in declared:
            declared = self.read_split_lists() | declared
        self.add_external_directories({os.path.dirname(p) for ps in declared.values() for p in ps})

        self.suffix = self.choose_format()
        self.format_name = FORMATS[self.suffix].NAME
        self.label_files = inventory.label_files
        self.pair_label_files(set().union(*declared.values()))
        self.images = self.assign_splits(declared)
        if "train" not in declared:
            self.check_unknown_lists()

    def list_images(self, split: str) -> list[str]:
        if split in self.entry_errors:
            log_message(str(self.entry_errors[split]))
        return self.images[split]

    def read_split(self, split: str) -> RawSplit:
        if split in self.entry_errors:
            raise self.entry_errors[split]
        name = f"The {split} split"
        self.check_missing(name, self.missing[split], len(self.images[split]))
        label_files = {path: self.label_files.get(path) for path in self.images[split]}
        if self.suffix == voc.SUFFIX:
            return voc.read_split(name, label_files, self.inventory)
        return yolo.read_split(name, label_files, self.config, self.inventory)

    def check_missing(self, source: str, names: list[str], found_count: int) -> None:
        """Tolerate a few missing images: people delete a bad image and leave its labels."""
        if not is_tolerable(len(names), len(names) + found_count):
            self.inventory.add_error(source, MISSING, *names)
        elif names:
            log_message(f"{source} has {len(names):,} images missing: {format_examples(names)}")

    # ---- Declared splits ----

    def read_entries(self, split: str) -> list[str]:
        """Return the images in the directories and lists that the config declares for `split`."""
        paths = []
        for entry in self.config.entries[split]:
            try:
                paths.append(locate_entry(entry, self.config, self.inventory))
            except InputError as error:
                self.entry_errors[split] = error
        directories = {path if os.path.isdir(path) else os.path.dirname(path) for path in paths}
        self.add_external_directories(directories)

        images = []
        known = self.inventory.images
        for path in paths:
            if os.path.isdir(path):  # its images are a contiguous range of the sorted list
                start, end = (bisect_left(known, path + chr(ord(os.sep) + i)) for i in (0, 1))
                images += known[start:end]
            else:
                images += self.read_list(path, split)
        return list(dict.fromkeys(images))

    def read_split_lists(self) -> dict[str, list[str]]:
        """Read train.txt and similar lists. Of VOC's ImageSets, only Main is for detection."""
        paths = [
            path
            for path in self.inventory.get_files(".txt")
            if "/imagesets/main/" in normalize_path_key(path)
            or not normalize_path_key(os.path.dirname(os.path.dirname(path))).endswith("/imagesets")
        ]
        lists = group_lists_by_split(paths)
        self.unknown_lists = lists.pop(None, [])
        declared = {}
        for split in filter(None, lists):
            sources: dict[str, str] = {}  # the list of each image
            contents: dict[str, set[str]] = {}
            for path in lists[split]:
                if yolo.is_label_file(path) or not read_bytes_without_nulls(path).strip():
                    continue  # the labels of train.jpg, or an empty list
                images = self.read_list(path, split)
                contents[path] = set(images)
                for other in {sources.setdefault(image, path) for image in images}:
                    if contents[other] != contents[path]:
                        raise InputError(f"{other} and {path} overlap but differ. Remove one.")
            if contents:
                declared[split] = list(sources)
        return declared

    def read_list(self, path: str, split: str) -> list[str]:
        self.inventory.declarations.add(path)
        matches = read_image_list(path, split, self.inventory)
        self.missing[split] += [line for line, paths in matches.items() if not paths]
        for paths in matches.values():
            self.inventory.check_unambiguous(self.inventory.get_name(path), paths)
        return [paths[0] for paths in matches.values() if paths]

    def add_external_directories(self, directories: set[str]) -> None:
        """List the declared directories that are outside the dataset, and their labels."""
        external = set(filter(self.inventory.is_external, directories))
        labels = {replace_directory(each, IMAGE_DIRECTORIES, "labels") for each in external}
        if external:
            self.inventory.add_directories(external | {d for d in labels if d and os.path.isdir(d)})

    def choose_format(self) -> str:
        examples = detect_formats(self.inventory)
        if len(examples) < 2:
            return next(iter(examples), yolo.SUFFIX)
        if self.config.path or find_image_sets(self.inventory):
            return yolo.SUFFIX if self.config.path else voc.SUFFIX
        names = " and ".join(map(self.inventory.get_name, examples.values()))
        raise InputError(
            f"The dataset has both YOLO and VOC labels, such as {names}. Add a data.yaml to use "
            "the .txt files, or remove the files of one format."
        )

    # ---- Pairing ----

    def pair_label_files(self, declared_images: set[str]) -> None:
        inventory = self.inventory
        unpaired = []
        for path in inventory.get_files(self.suffix):
            # labels/a.txt belongs to images/a.jpg, or else to labels/a.jpg.
            directory, stem = os.path.split(os.path.splitext(path)[0])
            bases = [replace_directory(directory, LABEL_DIRECTORIES, n) for n in IMAGE_DIRECTORIES]
            matches = [inventory.find_by_stem(b + os.sep + stem) for b in (*bases, directory) if b]
            matches.sort(key=lambda images: (declared_images.isdisjoint(images), not images))
            if matches[0] and path not in inventory.declarations:
                self.add_pair(matches[0], path)
            elif (
                FORMATS[self.suffix].is_label_file(path)
                or not read_bytes_without_nulls(path, 64).strip()
            ):
                unpaired.append(path)

        # A file whose siblings are paired has lost its image, and must not take another one.
        paired_directories = set(map(os.path.dirname, self.label_files.values()))
        is_declared = self.config.path or find_image_sets(inventory)
        settled = set(self.label_files) if is_declared else set()
        orphans = []
        for path in unpaired:
            name = os.path.splitext(inventory.get_name(path))[0]
            split = parse_split_name(os.path.dirname(name))
            is_orphan = os.path.dirname(path) in paired_directories
            images = [] if is_orphan else inventory.relocate(name, split)
            if images and settled.isdisjoint(images):
                self.add_pair(images, path)
            elif not images and FORMATS[self.suffix].is_label_file(path):
                orphans.append(path)

        if not self.label_files:
            raise next(iter(self.entry_errors.values()), None) or InputError(
                f"No {self.suffix} label file in {inventory.root} is named after an image. If the "
                "images are elsewhere, pass --images."
            )
        inventory.skipped |= dict.fromkeys(orphans, "labels without an image")
        self.check_missing(DATASET, [*map(inventory.get_name, orphans)], len(self.label_files))

    def add_pair(self, images: list[str], path: str) -> None:
        self.inventory.check_unambiguous(DATASET, images)
        other = self.label_files.setdefault(images[0], path)
        if other != path and not are_identical(other, path):
            names = " and ".join(map(self.inventory.get_name, (other, path)))
            self.inventory.add_error(DATASET, "images with two label files (remove one)", names)

    # ---- Splits ----

    def assign_splits(self, declared: dict[str, list[str]]) -> dict[str, list[str]]:
        """Use the declared splits, and directory names for the others."""
        inventory = self.inventory
        directories = set(map(os.path.dirname, self.label_files))
        pool = [path for path in inventory.images if os.path.dirname(path) in directories]
        groups = split_by_directory(pool)
        if "train" not in declared:
            inventory.skipped |= dict.fromkeys(groups[None], UNKNOWN_ROLE)
        if not groups["test"]:  # an unlabeled test/ directory can still be predicted on
            tests = split_by_directory(inventory.images)["test"]
            groups["test"] = [path for path in tests if os.path.dirname(path) not in directories]

        listed = set().union(*declared.values())
        label_stems = set(map(get_stem_key, inventory.get_files(LABEL_SUFFIXES)))
        splits: dict[str, list[str]] = {split: [] for split in SPLITS}
        for split in SPLITS:
            paths = declared.get(split, [path for path in groups[split] if path not in listed])
            is_annotated = split != "test" or any(path in self.label_files for path in paths)
            for path in paths:
                inventory.skipped.pop(path, None)
                if reason := self.get_skip_reason(path, is_annotated, label_stems):
                    inventory.skipped[path] = reason
                else:
                    splits[split].append(path)
        return splits

    def get_skip_reason(self, image: str, is_annotated: bool, label_stems: set[str]) -> str | None:
        """Return None if the image is labeled or is background."""
        if image in self.label_files:
            return None
        if is_prediction_output(image):
            return "outputs of --predict"
        if not is_searchable(os.path.basename(os.path.dirname(image)), None):
            return "in a directory of masks"
        if is_annotated and get_stem_key(image) in label_stems:
            return "no label file of its own, but another has its stem"
        return "no XML file" if is_annotated and self.suffix == voc.SUFFIX else None

    def check_unknown_lists(self) -> None:
        """Reject a list that selects part of the training images, such as holdout.txt."""
        train = {path for path in self.images["train"] if path in self.label_files}
        stems = set(map(get_stem_key, self.inventory.images))
        names = []
        for path in self.unknown_lists:
            if get_stem_key(path) in stems or path.lower().endswith(yolo.CLASS_FILE_ENDINGS):
                continue
            with suppress(InputError):  # a README need not be UTF-8
                matches = read_image_list(path, None, self.inventory).values()
                listed = [paths[0] for paths in matches if paths]
                is_subset = 0 < len(train.intersection(listed)) < len(train)
                if is_subset and 2 * len(listed) > len(matches):
                    names.append(self.inventory.get_name(path))
        if names:
            raise InputError(
                f"These image lists have an unknown role: {format_examples(names, 4)}. Rename "
                "them to train.txt, val.txt or test.txt, or remove them."
            )
