"""The validation of boxes and pixels, which is the same for all formats."""

import math
import random
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from dab_detr import InputError
from dab_tools.data import annotations, read_dataset
from dab_tools.data.images import open_image, read_plain_jpeg_size
from dab_tools.data.records import compute_fingerprint, log_dataset_summary
from tests.datasets import count_images, get_read_error, get_skipped, write_coco, write_noise
from tests.helpers import edit_json, truncate_file

RLE = {"counts": [0, 128 * 128], "size": [128, 128]}


def read_record(dataset_copy, *changes):
    """Return the record of an image with one annotation for each of `changes`."""
    default = {"image_id": 0, "category_id": 0, "bbox": [10, 10, 20, 10]}
    entries = [default | change for change in changes]
    edit_json(dataset_copy / "val.json", lambda data: data.update(annotations=entries))
    return read_dataset(dataset_copy)[1].records[0]


def make_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


# ---- Boxes ----


def test_imprecise_boxes_are_clipped_and_empty_ones_are_dropped(dataset_copy, capsys):
    boxes = [[-9, 5, 30, 10], [40, 40, -10, -20], [5, 5, 0, 9], [200, 5, 9, 9], [math.nan] * 4]
    record = read_record(dataset_copy, *({"bbox": box} for box in boxes))
    assert record.boxes_xyxy.tolist() == [[0, 5, 21, 15], [30, 20, 40, 40]]
    assert "dropped 3 empty" in capsys.readouterr().out


def test_rotated_box_becomes_its_bounding_box(dataset_copy):
    record = read_record(dataset_copy, dict(bbox=[40, 55, 40, 10], attributes={"rotation": 30}))
    expected = [60 - 19.82, 60 - 14.33, 60 + 19.82, 60 + 14.33]
    assert record.boxes_xyxy[0] == pytest.approx(expected, abs=0.01)


def test_duplicate_boxes_are_read_once(dataset_copy):
    def duplicate(data):
        copies = [e | {"bbox": [value + 0.001 for value in e["bbox"]]} for e in data["annotations"]]
        data["annotations"] += copies

    expected = compute_fingerprint(*read_dataset(dataset_copy))
    edit_json(dataset_copy / "train.json", duplicate)
    assert compute_fingerprint(*read_dataset(dataset_copy)) == expected


def test_one_box_may_have_two_classes(dataset_copy):
    assert read_record(dataset_copy, {}, {"category_id": 1}, {}).labels.tolist() == [0, 1]


@pytest.mark.parametrize("flag, expected", [(1, True), (True, True), ("1", True), ("0", False)])
def test_ignore_region_is_treated_as_a_crowd(dataset_copy, flag, expected):
    record = read_record(dataset_copy, {"ignore": flag}, {"category_id": 1})
    assert record.is_crowd.tolist() == [expected, False]


@pytest.mark.parametrize("area, expected", [(128 * 128, 200), (150, 150), (0.01, 200), (None, 200)])
def test_implausible_area_is_replaced_by_the_box_area(dataset_copy, area, expected):
    assert read_record(dataset_copy, {"area": area}).areas.tolist() == [expected]


def test_cvat_masks_are_objects_and_coco_crowds_are_not(dataset_copy):
    crowd = {"iscrowd": 1, "segmentation": RLE}
    cvat_mask = crowd | {"attributes": {"occluded": False}}
    polygon = {"category_id": 1}
    assert read_record(dataset_copy, crowd).is_crowd.tolist() == [False]
    assert read_record(dataset_copy, cvat_mask, polygon).is_crowd.tolist() == [False, False]
    assert read_record(dataset_copy, crowd, polygon).is_crowd.tolist() == [True, False]


def test_polygons_without_a_bbox_give_their_bounding_box(dataset_copy):
    entry = {"bbox": [], "segmentation": [[5, 6, 30, 8, 9, 20], [40, 40, 41, 45, 39, 44]]}
    assert read_record(dataset_copy, entry).boxes_xyxy.tolist() == [[5, 6, 41, 45]]


def test_xyxy_boxes_are_rejected(dataset_copy):
    def convert_to_xyxy(data):
        for entry in data["annotations"]:
            x, y, w, h = entry["bbox"]
            entry.update(bbox=[x, y, x + w, y + h], area=None)

    edit_json(dataset_copy / "train.json", convert_to_xyxy)
    assert "two corners" in get_read_error(dataset_copy)


def write_random_boxes(seed, count=100, shift=0, overhang=0):
    """Write boxes all over a 200 px image, with x and y shifted by a fraction of the sides."""
    rng = random.Random(seed)
    boxes = []
    for _ in range(count):
        w, h = rng.uniform(10, 50), rng.uniform(10, 50)
        x, y = (rng.uniform(-overhang, 200 - side + overhang) for side in (w, h))
        boxes.append([x + shift * w, y + shift * h, w, h])
    write_coco("set/labels.json", {"a.png": boxes}, size=(200, 200))


@pytest.mark.parametrize("seed", range(5))
def test_centered_boxes_are_rejected_and_imprecise_ones_are_not(seed):
    write_random_boxes(seed, shift=0.5)
    assert re.search("centers.*subtract half", get_read_error("set", split="train"))
    for overhang in (0, 9):
        write_random_boxes(seed, overhang=overhang)
        assert read_dataset("set", "train")[0].get_max_box_count() == 100


def test_image_with_too_many_boxes_is_rejected():
    write_random_boxes(0, count=2500)
    assert read_dataset("set", "train")[0].get_max_box_count() == 2500
    write_random_boxes(0, count=2501)
    assert re.search("more than 2,500 boxes.*a.png", get_read_error("set", split="train"))


def test_summary_names_classes_without_training_boxes(dataset_copy, capsys):
    def change(data):
        data["categories"][1]["name"] = "bell\a\x1b[2J"
        for entry in data["annotations"]:
            entry["iscrowd"] = int(entry["category_id"] == 0)

    edit_json(dataset_copy / "train.json", change)
    log_dataset_summary(*read_dataset(dataset_copy))
    output = capsys.readouterr().out
    assert re.search(r"ellipse +0 +\d+ +never learned", output)
    assert re.search(r"rectangle +0 +\d+ +never learned", output)
    assert "bell\\x07\\x1b[2J" in output and "\x1b" not in output


def test_summary_counts_background_images(capsys):
    write_coco("set/labels.json", {"a.png": [[5, 5, 9, 9]], "b.png": [], "c.png": []})
    log_dataset_summary(*read_dataset("set", "train"))
    assert "2 of 3 training images have no boxes" in capsys.readouterr().out


# ---- Images ----


def test_images_become_exif_transposed_8_bit_rgb():
    gray = np.append(np.arange(23) * 10, 255).astype(np.uint8).reshape(4, 6)
    image = Image.fromarray(gray)
    for name in ("rotated.png", "rotated.tif"):
        image.rotate(90, expand=True).save(name, exif=make_rotation_exif())
    image.convert("CMYK").save("cmyk.tif")
    image.convert("LA").save("alpha.png")
    for bits in (8, 10, 12, 16):
        levels = (gray / 255 * (2**bits - 1)).round().astype(np.uint16)
        Image.fromarray(levels).save(f"bits{bits}.png")
    Image.fromarray((gray / 255).astype(np.float32)).save("float.tif")
    for path in Path().glob("*.*"):
        assert np.array_equal(open_image(str(path), (6, 4)), np.dstack([gray] * 3)), path


def write_16_bit_rgb_png(path, value):
    """Pillow cannot write this format."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"\0" + struct.pack(">3H", value, value, value)),
        b"IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n"
    for name, body in chunks.items():
        checksum = struct.pack(">I", zlib.crc32(name + body))
        content += struct.pack(">I", len(body)) + name + body + checksum
    Path(path).write_bytes(content)


def test_unsupported_bit_depths_are_rejected():
    write_16_bit_rgb_png("color.png", 65535)
    assert open_image("color.png").getpixel((0, 0)) == (255, 255, 255)
    write_16_bit_rgb_png("color.png", 4095)
    Image.fromarray(np.float32([[-1000, 3000]])).save("scan.tif")
    for name in ("color.png", "scan.tif"):
        with pytest.raises(InputError, match="8.bit"):
            open_image(name)


@pytest.mark.parametrize("brightest", ["train/12.png", "val/4.png"])
def test_one_white_level_applies_to_the_whole_dataset(dataset_copy, monkeypatch, brightest):
    monkeypatch.setattr(annotations, "CHECKED_FIRST", 2)
    assert read_dataset(dataset_copy)[0].white == 0
    for path in dataset_copy.glob("*/*.png"):
        pixels = np.full((128, 128), 800, dtype=np.uint16)
        pixels[-1, -1] = 4000 if path == dataset_copy / brightest else 900
        Image.fromarray(pixels).save(path)

    for requested, white, gray in [(0, 4095, 50), (1023, 1023, 199)]:
        splits = read_dataset(dataset_copy, white=requested)
        assert {split.white for split in splits} == {white}
        assert {image.getpixel((0, 0)) for split in splits for image, _ in split} == {(gray,) * 3}


def test_a_few_unreadable_images_are_skipped_and_many_are_an_error(dataset_copy):
    truncate_file(dataset_copy / "train/3.png")
    truncate_file(dataset_copy / "val/1.png")
    assert count_images(dataset_copy) == [12, 4]
    assert list(get_skipped(dataset_copy).values()) == ["unreadable"] * 2
    for index in (4, 5, 6):
        truncate_file(dataset_copy / f"train/{index}.png")
    assert "4 of 13 images cannot be read" in get_read_error(dataset_copy)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, (300, 20)),
        (dict(progressive=True, icc_profile=bytes(70_000)), (300, 20)),
        (dict(exif=make_rotation_exif()), None),
        (dict(format="PNG"), None),
    ],
)
def test_fast_header_parser_reads_only_jpegs_without_an_orientation(options, expected):
    write_noise("a.jpg", (300, 20), **options)
    assert read_plain_jpeg_size("a.jpg") == expected


def test_oversized_images_are_named(dataset_copy, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5_000)
    assert re.search(r"0\.png.*limit", get_read_error(dataset_copy))


def test_stored_size_of_a_rotated_image_is_accepted_only_if_the_boxes_decide():
    write_coco("val.json", {"a.jpg": [[5, 5, 20, 20]]})
    write_noise("a.jpg", (100, 60), exif=make_rotation_exif())
    edit_json(Path("val.json"), lambda data: data["images"][0].update(width=100, height=60))
    assert "EXIF" in get_read_error(".")
    edit_json(Path("val.json"), lambda data: data["annotations"][0].update(bbox=[5, 70, 20, 20]))
    assert read_dataset(".")[1].records[0].size == (60, 100)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
def test_image_with_damaged_exif_is_read(dataset_copy, image_format):
    write_noise(dataset_copy / "val/1.png", (128, 128), format=image_format, exif=b"Exif\0\0junk")
    assert count_images(dataset_copy) == [13, 5]


def test_heic_images_are_named_whatever_their_suffix(dataset_copy):
    for path in (dataset_copy / "val").iterdir():
        path.write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    assert re.search("5 of 5.*HEIC.*JPEG", get_read_error(dataset_copy))
