"""For the reader's tests: small datasets in each format, and summaries of what was read."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dab_detr import InputError
from dab_tools.data import read_dataset
from dab_tools.data.shapes import CLASSES, SIDE


def read_contents(path, **options):
    """Return each split's images, as their pixel sums, class names and boxes."""

    def summarize(split, image, target):
        names = [split.classes[label] for label in target["labels"]]
        return np.sum(image), names, target["boxes"].double().round(decimals=2).tolist()

    splits = read_dataset(path, **options)
    return [sorted(summarize(split, *sample) for sample in split) for split in splits]


def count_images(path, **options):
    return [len(split) for split in read_dataset(path, **options)]


def get_skipped(path, **options):
    return read_dataset(path, **options)[1].report["skipped"]


def get_read_error(path, **options):
    with pytest.raises(InputError) as error:
        read_dataset(path, **options)
    return str(error.value)


def get_file_names(split):
    return [Path(record.path).name for record in split.records]


def write_text(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode(encoding))


def write_noise(path, size=(40, 40), seed=None, **options):
    """Write an image whose pixels depend on `seed`, or else on its path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = random.Random(str(seed or path)).randbytes(size[0] * size[1])
    Image.frombytes("L", size, pixels).save(path, **options)


def write_decoys(source, directory):
    """Write different images under the names of those in `source`."""
    for path in Path(source).glob("*.png"):
        write_noise(Path(directory, path.name), (SIDE, SIDE))


def remove_splits(dataset_copy):
    """Leave labels.json and 13 images in data/."""
    (dataset_copy / "val.json").unlink()
    shutil.rmtree(dataset_copy / "val")
    (dataset_copy / "train").rename(dataset_copy / "data")
    (dataset_copy / "train.json").rename(dataset_copy / "labels.json")
    return dataset_copy


def format_coco(boxes_by_name):
    images = [{"id": name, "file_name": name} for name in boxes_by_name]
    annotations = [
        {"image_id": name, "category_id": 1, "bbox": box}
        for name, boxes in boxes_by_name.items()
        for box in boxes
    ]
    categories = [{"id": 1, "name": "thing"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def write_coco(path, boxes_by_name, size=(40, 40)):
    """Write a COCO file of one class, and its images relative to it."""
    write_text(path, format_coco(boxes_by_name))
    for name in boxes_by_name:
        write_noise(Path(path).parent / name, size)


def convert_shapes(shapes, image_template, label_template, format_labels):
    """Copy `shapes` with one label file per image. The templates have {split} and {number}."""
    for split in ("train", "val"):
        data = json.loads((shapes / f"{split}.json").read_text())
        for image in data["images"]:
            entries = [entry for entry in data["annotations"] if entry["image_id"] == image["id"]]
            objects = [(entry["category_id"], *entry["bbox"]) for entry in entries]
            fields = {"split": split, "number": image["id"]}
            write_text(label_template.format(**fields), format_labels(objects))
            image_path = Path(image_template.format(**fields))
            image_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(shapes / split / image["file_name"], image_path)


def format_yolo(objects):
    lines = []
    for label, x, y, w, h in objects:
        values = [pixels / SIDE for pixels in (x + w / 2, y + h / 2, w, h)]
        lines.append(" ".join(map(str, [label, *values])))
    return "\n".join(lines) + "\n"


def format_voc(objects, side=SIDE):
    lines = ["<annotation><filename>1.png</filename>"]  # stale, as after a rename
    lines.append(f"<size><width>{side}</width><height>{side}</height></size>")
    for label, x, y, w, h in objects:
        box = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
        lines.append(f"<object><name>{CLASSES[label]}</name><bndbox>{box}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"])
