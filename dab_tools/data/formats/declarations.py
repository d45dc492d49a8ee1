"""The files that declare a YOLO or VOC dataset: data.yaml, Darknet's .data, and image lists."""

import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dab_detr import InputError, wrap_errors
from dab_tools.data.files import (
    SPLIT_WORD,
    TRAINVAL,
    get_image_suffix,
    normalize_path_key,
    parse_split_name,
    read_bytes_without_nulls,
    read_text,
)
from dab_tools.data.inventory import Inventory
from dab_tools.data.raw import normalize_class_name
from dab_tools.utils.console import log_message

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
CLASS_KEY = re.compile(rb"""(?<![\w-])(names|nc)["']?\s*[:=]""")
DATASET_KEY = re.compile(rb"""(?<![\w-])(names|train|val)["']?\s*[:=]""")
MAX_CONFIG_SIZE = 2**20  # bytes that are searched for these keys
YAML_NULLS = ("", "~", "null", "None")


class DatasetConfig(NamedTuple):
    path: str
    names: dict[int, str]
    base: str  # the `path` entry, to which the other entries are relative
    entries: dict[str, list[str]]  # by split: image directories or list files, as written
    keypoint_value_count: int  # in each row
    task: str


EMPTY_CONFIG = DatasetConfig("", {}, "", {}, 0, "")


def find_configs(inventory: Inventory) -> list[str]:
    """Return the topmost files that describe a dataset, as opposed to a model or a run."""
    paths = []
    for path in inventory.get_files(CONFIG_SUFFIXES):
        content = read_bytes_without_nulls(path, MAX_CONFIG_SIZE)
        has_keys = CLASS_KEY.search(content) and DATASET_KEY.search(content)
        if has_keys or os.path.basename(path) == "data.yaml":
            paths.append(path)
    depth = min((path.count(os.sep) for path in paths), default=0)
    return [path for path in paths if path.count(os.sep) == depth]


def read_config(path: str, inventory: Inventory) -> DatasetConfig:
    text = read_text(path)
    inventory.declarations.add(path)
    with wrap_errors(path, yaml.YAMLError, ValueError, TypeError, RecursionError):
        if path.lower().endswith(".data"):
            data = dict(re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)\s*$", text, re.MULTILINE))
            data["nc"] = data.get("classes", "")
        else:
            # BaseLoader constructs no objects and keeps scalars as text, so 010 is not octal.
            data = yaml.load(text, yaml.BaseLoader)
        if not isinstance(data, dict):
            raise InputError("expected the entries train, val and names")
        data = {key.lower(): value for key, value in data.items() if value not in YAML_NULLS}

        entries: dict[str, list[str]] = {}
        for key in filter(SPLIT_WORD.fullmatch, data):
            values = data[key] if isinstance(data[key], list) else [data[key]]
            paths = [parse_path(value) for value in values]
            if entries.setdefault(parse_split_name(key) or key, paths) != paths:
                raise InputError(f"`{key}` is the second entry for its split; remove one")
        keypoint_value_count = math.prod(map(int, data.get("kpt_shape") or [0]))
        base = parse_path(data.get("path", ""))
        config = DatasetConfig(path, {}, base, entries, keypoint_value_count, data.get("task", ""))
        return config._replace(names=parse_names(data, config, inventory))


def parse_path(value: object) -> str:
    if not isinstance(value, str):
        raise InputError("expected a path, but found a nested list or mapping")
    return value.replace("\\", "/")


def parse_names(
    data: dict[str, Any], config: DatasetConfig, inventory: Inventory
) -> dict[int, str]:
    names = data.get("names", {})
    if isinstance(names, str) and names.endswith((".names", ".txt", ".list")):
        names = read_class_file(locate_entry(parse_path(names), config, inventory), inventory)
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(n and isinstance(n, str) for n in names.values()):
        raise InputError("names must be a list of nonempty names, such as [cat, dog]")
    if names and int(data.get("nc") or len(names)) != len(names):
        raise InputError(f"the class count is {data['nc']}, but there are {len(names)} names")
    return dict(sorted((int(index), normalize_class_name(name)) for index, name in names.items()))


def read_class_file(path: str, inventory: Inventory) -> dict[int, str]:
    inventory.declarations.add(path)
    names = map(normalize_class_name, read_text(path).lstrip().splitlines())
    return {index: name for index, name in enumerate(names) if name}


def locate_entry(entry: str, config: DatasetConfig, inventory: Inventory) -> str:
    """Return the path that an entry refers to: as written if it exists, and else relocated."""
    directory = os.path.dirname(config.path)
    written = os.path.normpath(os.path.expanduser(os.path.join(config.base, entry)))
    has_image_root = inventory.image_root != inventory.root
    as_written = os.path.normpath(os.path.join(directory, written))
    if inventory.is_external(as_written):  # a link may lead back into the dataset
        real_path = os.path.realpath(as_written)
        as_written = as_written if inventory.is_external(real_path) else real_path
    if os.path.isfile(as_written) or (os.path.exists(as_written) and not has_image_root):
        return as_written

    # The entry was written on another machine, or before a rename: try its endings, longest first.
    parts = [part for part in written.split(os.sep) if part not in ("", os.pardir)]
    split = parse_split_name("/".join(entry.rstrip("/").split("/")[-2:]))
    endings = [os.path.join(*parts[start:]) for start in range(len(parts))]
    endings = [ending for ending in endings if not split or parse_split_name(ending) == split]
    bases = [inventory.image_root, directory] if has_image_root else [directory, inventory.root]
    relocated = (os.path.join(base, ending) for ending in endings for base in bases)
    paths = [os.path.normpath(path) for path in relocated if os.path.exists(path)][:1]
    # YOLOv5 and Darknet resolve a path against the working directory.
    if os.path.exists(written) and not (paths and has_image_root):
        paths.append(os.path.abspath(written))
    if not paths:
        raise InputError(
            f"{config.path}: {entry} does not exist. Correct or remove the entry, or pass --images."
        )
    if not os.path.samefile(paths[0], paths[-1]):
        raise InputError(f"{config.path}: {entry} matches {' and '.join(paths)}. Make it absolute.")
    if inventory.get_name(paths[0]) != os.sep.join(parts):
        log_message(f"{written} is read from {paths[0]}.")
    return paths[0]


def find_image_sets(inventory: Inventory) -> list[str]:
    return [
        path
        for path in inventory.get_files(".txt")
        if "/imagesets/main/" in normalize_path_key(path)
    ]


def group_lists_by_split(paths: list[str]) -> dict[str | None, list[str]]:
    """Group text files by the split that their stem is, as in train.txt, or under None."""
    lists: dict[str | None, list[str]] = defaultdict(list)
    for path in paths:
        stem = Path(path).stem.lower()
        if TRAINVAL.fullmatch(stem):
            lists["trainval"].append(path)
        else:
            lists[parse_split_name(stem) if SPLIT_WORD.fullmatch(stem) else None].append(path)
    # trainval.txt stands in for a missing train.txt. The val images are removed from it later.
    directories = set(map(os.path.dirname, lists["train"]))
    lists["train"] += [
        p for p in lists.pop("trainval", []) if os.path.dirname(p) not in directories
    ]
    return {split: sorted(paths) for split, paths in lists.items() if paths}


def read_image_list(path: str, split: str | None, inventory: Inventory) -> dict[str, list[str]]:
    """Return the matching images of each line. A line may omit directories and the suffix."""
    directory = os.path.dirname(path)
    bases = [directory]
    if normalize_path_key(directory).endswith("/imagesets/main"):
        bases = [str(Path(directory).parents[1] / name) for name in ("JPEGImages", "images")]
    matches = {}
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        first_column = line.split()[0]  # PaddleDetection adds the label file as a second column
        name = first_column if get_image_suffix(first_column) else line
        matches[line] = (
            inventory.find_as_written(name, bases)
            or inventory.relocate(name, split)
            or inventory.relocate(name, None)  # val.txt may select from a directory called train/
        )
    return matches
