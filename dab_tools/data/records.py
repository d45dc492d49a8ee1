"""A dataset after reading: a validated record for each image, grouped into splits."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dab_detr import TensorDict
from dab_tools.data.images import ImageSize, open_image
from dab_tools.data.masks import RLE
from dab_tools.utils.console import log_message

JsonObject = dict[str, Any]
Id = int | float | str  # as in the COCO file; the other formats use paths and names

# Bytes hashed for an image key. Uncompressed files need more, since their sizes are often equal.
COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
COMPRESSED_SAMPLE_SIZE = 2**12
UNCOMPRESSED_SAMPLE_SIZE = 2**20


class Record(NamedTuple):
    """An image file and its N annotations."""

    id: Id
    path: str
    size: ImageSize  # after the EXIF transpose
    boxes_xyxy: np.ndarray  # (N, 4), in pixels
    labels: np.ndarray  # (N,), indices into Split.classes
    areas: np.ndarray  # (N,), for COCO's small, medium and large ranges
    is_crowd: np.ndarray  # (N,): a crowd or ignore region, which is not a training target
    white: float = 0  # as in Split
    masks: tuple[RLE, ...] | None = None  # one for each box, if requested
    is_difficult: np.ndarray | None = None  # (N,): VOC's flag, implies is_crowd; None if all False

    def has_boxes(self) -> bool:
        return not self.is_crowd.all()


@dataclass
class Split:
    records: list[Record]
    classes: list[str]  # the same for all splits of a dataset
    category_ids: dict[str, Id] = field(default_factory=dict)  # by class name
    unreadable: int = 0  # the number of listed images that could not be decoded
    white: float = 0  # the white level of grayscale images with more than 8 bits; 0 if none
    is_annotated: bool = True  # False if it has only images, like COCO test-dev
    is_training_data: bool = False  # True if an evaluation split consists of training images
    report: JsonObject = field(default_factory=dict, repr=False)  # the content of dataset.json

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Image.Image, TensorDict]:
        record = self.records[index]
        is_target = ~record.is_crowd
        boxes_xyxy = torch.tensor(record.boxes_xyxy[is_target]).float()
        labels = torch.tensor(record.labels[is_target])
        image = open_image(record.path, record.size, white=record.white)
        return image, {"boxes": boxes_xyxy, "labels": labels}

    def count_boxes_by_class(self) -> np.ndarray:
        labels = [label for r in self.records for label in r.labels[~r.is_crowd].tolist()]
        return np.bincount(np.array(labels, dtype=int), minlength=len(self.classes))

    def get_max_box_count(self) -> int:
        return max((len(record.labels) for record in self.records), default=0)


def compute_fingerprint(*splits: Split) -> str:
    """Return a hash of all boxes and labels, which is independent of the dataset's location."""
    digest = hashlib.sha256()
    for split in splits:
        for record in split.records:
            digest.update(record.boxes_xyxy.tobytes() + record.labels.tobytes())
            digest.update(record.is_crowd.tobytes() + b"|")
    return digest.hexdigest()


def compute_image_key(path: str) -> int:
    """Hash the file's size and its middle bytes into an int64, which survives a rename."""
    is_compressed = path.lower().endswith(COMPRESSED_SUFFIXES)
    sample_size = COMPRESSED_SAMPLE_SIZE if is_compressed else UNCOMPRESSED_SAMPLE_SIZE
    try:
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - sample_size, 0) // 2)
            sample = b"%d:%b" % (size, file.read(sample_size))
    except OSError:  # the loader reports an unreadable image
        sample = os.fsencode(path)
    return int.from_bytes(hashlib.sha256(sample).digest()[:8], signed=True)


def compute_image_keys(split: Split) -> np.ndarray:
    return np.array([compute_image_key(record.path) for record in split.records], dtype=np.int64)


def log_dataset_summary(train_set: Split, val_set: Split) -> None:
    """Print the box count of each class in each split, and warn about classes without boxes."""
    log_message(f"{'':>24} {'train':>9} {'eval':>9}")
    log_message(f"{'images':>24} {len(train_set):9,} {len(val_set):9,}")
    rows = zip(train_set.classes, train_set.count_boxes_by_class(), val_set.count_boxes_by_class())
    for name, train_count, val_count in rows:
        warning = ""
        if not train_count:
            warning = "  never learned: no training boxes (crowd regions do not count)"
        elif not val_count:
            warning = "  not evaluated"
        log_message(f"{name:>24} {train_count:9,} {val_count:9,}{warning}")

    background_count = sum(not record.has_boxes() for record in train_set.records)
    if background_count:
        log_message(
            f"{background_count:,} of {len(train_set):,} training images have no boxes and are "
            "used as background. If they are unlabeled, label or remove them."
        )
