"""Listing directories, and parsing and comparing paths."""

import filecmp
import os
import re
from codecs import BOM_UTF8
from pathlib import Path
from unicodedata import normalize

from dab_detr import InputError, wrap_errors
from dab_tools.data.images import IMAGE_SUFFIXES
from dab_tools.utils.console import log_message

SPLITS = ("train", "val", "test")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation|set)?(?![a-z])")
TRAINVAL = re.compile(r"train[ _-]?val[a-z]*", re.IGNORECASE)
# Labels may also refer to rarer formats, and to HEIC, which is listed so that an error can name it.
DATASET_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, ".ppm", ".pgm", ".jp2", ".mpo", ".heic", ".heif")
LABEL_SUFFIXES = (".txt", ".xml", ".json")
RUN_FILE_PAIRS = (("settings.json", "last.pt"), ("dataset.json", "log.jsonl"))  # either marks a run
NOT_UTF8 = "the encoding is not UTF-8; save the file as UTF-8"


def resolve_path_argument(argument: str | Path, base: str = "") -> str:
    """Return the absolute path of an argument, from `base` or else the working directory."""
    path = os.path.expanduser(argument)
    for candidate in (Path(base, path), Path(path)):
        if candidate.is_dir():
            return str(candidate.resolve())
        if candidate.exists():
            return str(candidate.parent.resolve() / candidate.name)
    hint = " The * was not expanded, so write the full name." if "*" in path else ""
    raise InputError(f"{path} is missing.{hint}")


def read_bytes(path: str, count: int = -1) -> bytes:
    with wrap_errors(path, OSError), open(path, "rb", buffering=0) as file:
        return file.read(count)


def read_bytes_without_nulls(path: str, count: int = -1) -> bytes:
    """Return bytes for recognizing a format by its ASCII keywords, which UTF-16 pads with zeros."""
    return read_bytes(path, count).replace(b"\0", b"")


def read_text(path: str) -> str:
    try:
        return read_bytes(path).removeprefix(BOM_UTF8).decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: {NOT_UTF8}.") from error


def list_files(root: Path) -> list[str]:
    """Return the sorted relative paths under `root`, without hidden files and run directories."""
    paths = []
    visited_links = set()
    real_root = root.resolve()
    for directory, subdirectories, names in os.walk(
        root, followlinks=True, onerror=lambda error: log_message(f"Cannot list: {error}")
    ):
        prefix = (os.path.relpath(directory, root) + os.sep).removeprefix(os.curdir + os.sep)
        paths += [prefix + name for name in names if not name.startswith(".")]

        parent = Path(directory).resolve()
        children = []
        for name in sorted(subdirectories):
            child = parent / name
            if name.startswith(".") or name == "__MACOSX" or is_run_directory(child):
                continue
            if child.is_symlink():  # follow each link once, and none that forms a cycle
                target = child.resolve()
                is_ancestor = parent.is_relative_to(target) or real_root.is_relative_to(target)
                links_into_root = target.is_relative_to(real_root) and not parent.is_relative_to(
                    real_root
                )
                if is_ancestor or links_into_root or child in visited_links:
                    continue
                visited_links.add(child)
            children.append(name)
        subdirectories[:] = children
    return sorted(paths)


def is_run_directory(directory: Path) -> bool:
    return any(all(os.path.exists(directory / name) for name in pair) for pair in RUN_FILE_PAIRS)


def is_inside(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory.rstrip(os.sep) + os.sep)


def are_identical(first: str, second: str) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:  # such as a dangling link
        return False


def parse_split_name(path: str) -> str | None:
    """Return the last split that `path` names, as in train2017/ or instances_Validation.json."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower()  # trainImages -> train images
    splits = SPLIT_WORD.findall(TRAINVAL.sub("", words))
    return splits[-1] if splits else None


def normalize_path_key(path: str) -> str:
    """Normalize separators, letter case and Unicode form, for comparison."""
    return normalize("NFC", path).replace("\\", "/").casefold()


def get_image_suffix(path: str) -> str:
    """Return the image suffix in lowercase, or "" for any other suffix, such as .v2."""
    suffix = path[path.rfind(".") :].lower()
    return suffix if suffix in DATASET_IMAGE_SUFFIXES else ""


def strip_image_suffix(path: str) -> str:
    while suffix := get_image_suffix(path):  # a.jpg.png -> a
        path = path[: -len(suffix)]
    return path


def get_stem_key(path: str) -> str:
    """Return what an image shares with its label files: a for A.JPG, a.txt and a.jpg.txt."""
    return normalize_path_key(strip_image_suffix(os.path.basename(path).rpartition(".")[0]))
