"""The files of a dataset: which image a name refers to, and what happened to each file."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from dab_detr import InputError
from dab_tools.data.files import (
    are_identical,
    get_image_suffix,
    is_inside,
    list_files,
    normalize_path_key,
    parse_split_name,
    strip_image_suffix,
)
from dab_tools.data.images import is_prediction_output
from dab_tools.utils.console import format_examples

MAX_EXAMPLE_LENGTH = 200
MISSING = "images missing (download them, correct their names, or pass --images)"
AMBIGUOUS = "images that match two different files (pass --images, or remove one)"
# These directories hold images that are derived from the dataset's, under the same names.
MASK_DIRECTORY = re.compile(
    r"(^|/)([^/]*_)?(masks?|segmentation[^/]*|seg|gt|ground.?truth|depth|thumbnails?)/"
)


class Inventory:
    """The state of one read of a dataset. All paths are absolute."""

    def __init__(self, root: str, image_root: str) -> None:
        self.root = root
        self.image_root = image_root  # differs from `root` if --images was passed
        self.files: dict[str, None] = {}  # a sorted set
        self.images: list[str] = []  # sorted
        self.classes: dict[str, int] = {}  # the label of each class name
        self.declarations: set[str] = set()  # the files that define splits or classes
        self.label_files: dict[str, str] = {}  # by image, for YOLO and VOC
        self.skipped: dict[str, str] = {}  # reasons by path
        self.errors: dict[tuple[str, str], list[object]] = defaultdict(list)
        self.add_directories({root, image_root})

    def add_directories(self, directories: Iterable[str]) -> None:
        """List more directories, and rebuild the indices."""
        paths = [
            os.path.join(each, name) for each in directories for name in list_files(Path(each))
        ]
        self.files = dict.fromkeys(sorted([*self.files, *paths]))
        self.images = [
            path
            for path in filter(get_image_suffix, self.files)
            if is_inside(path, self.image_root) or not is_inside(path, self.root)
        ]
        self.images_by_stem = defaultdict(list)
        for path in self.images:
            self.images_by_stem[normalize_path_key(strip_image_suffix(path))].append(path)
        self.images_by_ending: dict[str, list[str]] = defaultdict(list)  # filled on first use
        self.match_ending = cache(self.match_ending_uncached)  # many directories may share a name

    def get_files(self, suffixes: str | tuple[str, ...]) -> list[str]:
        return [path for path in self.files if path.lower().endswith(suffixes)]

    def get_name(self, path: str) -> str:
        """Return `path` for display: relative to the root, or absolute if it is outside."""
        return path.removeprefix(self.root + os.sep)

    def get_image_id(self, path: str) -> str:
        if path.startswith(self.image_root + os.sep):
            return path[len(self.image_root) + 1 :]
        return os.path.relpath(path, self.image_root)

    def is_external(self, path: str) -> bool:
        return not is_inside(path, self.root) and not is_inside(path, self.image_root)

    def get_label(self, class_name: str) -> int:
        """A class is identified by its name, whichever number each file gives it."""
        return self.classes.setdefault(class_name, len(self.classes))

    # ---- Image lookup. Each method returns one path, none, or two that differ. ----

    def find_as_written(self, name: str, bases: Iterable[str], suffix: str = "") -> list[str]:
        """Resolve `name` against each of `bases`. If `suffix` is set, the image must have it."""
        name = name.replace("\\", "/")
        for base in bases:
            path = os.path.normpath(os.path.join(base, name))
            if path in self.files or (self.is_external(path) and os.path.isfile(path)):
                return [path]
            if paths := self.find_by_stem(path, suffix):
                return paths
        return []

    def find_by_stem(self, path: str, suffix: str = "") -> list[str]:
        paths = self.images_by_stem.get(normalize_path_key(strip_image_suffix(path)), [])
        return self.select_image(paths, os.path.basename(path), suffix)

    def relocate(self, name: str, split: str | None, suffix: str = "") -> list[str]:
        """Find the image whose path has the longest ending in common with `name`."""
        if not self.images_by_ending:
            for path in self.images:
                for ending in list_endings(self.get_image_id(path)):
                    self.images_by_ending[ending].append(path)
        file_name = name.replace("\\", "/").rpartition("/")[2]
        for ending in list_endings(name):
            if ending in self.images_by_ending and (
                paths := self.match_ending(ending, file_name, split, suffix)
            ):
                return paths
        return []

    def match_ending_uncached(
        self, ending: str, file_name: str, split: str | None, suffix: str
    ) -> list[str]:
        paths = []
        for path in self.images_by_ending[ending]:
            prefix = "/".join(self.get_image_id(path).split(os.sep)[: -1 - ending.count("/")])
            if is_searchable(prefix, split):
                paths.append(path)
        return self.select_image(paths, file_name, suffix)

    def select_image(self, paths: list[str], file_name: str, suffix: str) -> list[str]:
        """Prefer the exact spelling, and treat identical copies as one file."""
        if suffix:
            paths = [path for path in paths if get_image_suffix(path) == suffix]
        if len(paths) < 2:
            return paths
        paths = [path for path in paths if not is_prediction_output(path)] or paths
        exact = [path for path in paths if file_name in (Path(path).name, Path(path).stem)]
        first, *others = sorted(exact or paths, key=lambda path: path.count(os.sep))
        different = next((other for other in others if not are_identical(first, other)), None)
        return [first, different] if different else [first]

    # ---- Errors are collected, so that one message reports all of them. ----

    def add_error(self, source: str, problem: str, *examples: object) -> None:
        if examples:
            self.errors[source, problem] += examples

    def check_unambiguous(self, source: str, paths: list[str]) -> None:
        if len(paths) > 1:
            self.add_error(source, AMBIGUOUS, " and ".join(map(self.get_name, paths)))

    def raise_errors(self) -> None:
        sentences = []
        for (source, problem), examples in self.errors.items():
            distinct = list(dict.fromkeys(str(each)[:MAX_EXAMPLE_LENGTH] for each in examples))
            sentences.append(
                f"{source} has {len(examples):,} {problem}: {format_examples(distinct)}."
            )
        if sentences:
            raise InputError(" ".join(sentences))


def list_endings(path: str) -> list[str]:
    """Return a/b/c, b/c and c for A/b/c.jpg."""
    parts = normalize_path_key(strip_image_suffix(path)).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


@cache
def is_searchable(directory: str, split: str | None) -> bool:
    """Return False if `directory` holds masks, or belongs to a split other than `split`."""
    if MASK_DIRECTORY.search(normalize_path_key(directory) + "/"):
        return False
    return split is None or parse_split_name(directory) in (None, split)
