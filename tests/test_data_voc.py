"""Pascal VOC XML gives the same dataset as COCO JSON."""

import re
from functools import partial
from pathlib import Path

import pytest

from dab_tools.data import read_dataset
from tests.datasets import (
    convert_shapes,
    count_images,
    format_voc,
    get_read_error,
    get_skipped,
    read_contents,
    write_decoys,
    write_noise,
    write_text,
)

TWO_OBJECTS = format_voc([(0, 10, 10, 20, 20), (1, 40, 55, 40, 10)])
VOC2007 = Path("devkit/VOC2007")
LISTS = VOC2007 / "ImageSets/Main"
STEMS = {"train": [f"t{i}" for i in range(13)], "val": [f"v{i}" for i in range(5)]}


@pytest.fixture
def devkit(shapes):
    """The development kit's layout, with masks and with the lists of other tasks."""
    stem = "{split[0]}{number}"
    images, labels = f"{VOC2007}/JPEGImages/{stem}.png", f"{VOC2007}/Annotations/{stem}.xml"
    convert_shapes(shapes, images, labels, format_voc)
    write_decoys(VOC2007 / "JPEGImages", VOC2007 / "SegmentationClass")
    for name, stems in (STEMS | {"trainval": STEMS["train"] + STEMS["val"]}).items():
        write_text(LISTS / f"{name}.txt", "\n".join(stems))
    write_text(LISTS / "ellipse_train.txt", "t0 -1\n")
    write_text(VOC2007 / "ImageSets/Segmentation/val.txt", "t0\n")
    return Path("devkit")


def edit_second_object(old, new, encoding="utf-8", header=""):
    start, _, end = TWO_OBJECTS.rpartition(old)
    write_text(VOC2007 / "Annotations/v0.xml", header + start + new + end, encoding)


def test_image_sets_define_the_splits(shapes, devkit):
    assert read_contents(devkit) == read_contents(shapes)
    (LISTS / "train.txt").unlink()
    assert read_contents(devkit) == read_contents(shapes)


def test_test_images_are_evaluated_only_on_request(devkit):
    (LISTS / "val.txt").rename(LISTS / "test.txt")
    (LISTS / "train.txt").replace(LISTS / "trainval.txt")
    assert count_images(devkit) == [10, 3]
    assert count_images(devkit, split="test") == [13, 5]


def test_missing_test_images_do_not_prevent_training(devkit):
    write_text(LISTS / "test.txt", "a\nb\nc\nd")
    assert count_images(devkit) == [13, 5]
    assert "4 images missing" in get_read_error(devkit, split="test")


def test_unlabeled_test_split_has_the_training_classes(devkit):
    write_noise(VOC2007 / "JPEGImages/new.png")
    write_text(LISTS / "test.txt", "new")
    _, test_set = read_dataset(devkit, "test", both=False)
    assert (len(test_set), test_set.is_annotated) == (1, False)
    assert test_set.classes == list(test_set.category_ids) == ["ellipse", "rectangle", "triangle"]


def test_list_refers_to_the_images_of_its_own_subset(devkit):
    write_noise(devkit / "VOC2012/JPEGImages/t0.png", (128, 128))
    write_text(devkit / "VOC2012/Annotations/t0.xml", TWO_OBJECTS)
    write_text(devkit / "VOC2012/ImageSets/Main/trainval.txt", "t0")
    assert count_images(devkit) == [14, 5]


def test_second_column_of_a_list_is_ignored(shapes, devkit):
    lines = [f"./JPEGImages/{stem}.png ./Annotations/{stem}.xml" for stem in STEMS["val"]]
    write_text(LISTS / "val.txt", "\n".join(lines))
    assert read_contents(devkit) == read_contents(shapes)


def test_list_of_unknown_role_is_rejected_unless_it_has_every_image(devkit):
    for name in ("train", "val"):
        (LISTS / f"{name}.txt").unlink()
    (LISTS / "trainval.txt").rename(LISTS / "default.txt")
    assert count_images(devkit) == [14, 4]
    write_text(LISTS / "holdout.txt", "\n".join(STEMS["val"]))
    assert re.search("unknown role.*holdout.txt", get_read_error(devkit))


def test_two_lists_of_one_split_that_overlap_are_named(devkit):
    write_text(devkit / "fold2/train.txt", "t0\nv0")
    assert re.search("Main.train.txt and .*fold2.train.txt", get_read_error(devkit))


def test_unlisted_and_unlabeled_images_are_skipped(devkit):
    write_text(LISTS / "train.txt", "\n".join(STEMS["train"][1:]))
    (VOC2007 / "Annotations/t3.xml").unlink()
    assert count_images(devkit) == [11, 5]
    skipped = {Path(name): reason for name, reason in get_skipped(devkit).items()}
    assert skipped[Path("VOC2007/JPEGImages/t0.png")] == "images in no split"
    assert skipped[Path("VOC2007/JPEGImages/t3.png")] == "no XML file"


@pytest.mark.parametrize(
    "images, labels, side",
    [
        ("{split}/{number}.jpg", "{split}/{number}.xml", 128),
        ("images/{split}/{number}.png", "annotations/{split}/{number}.xml", 0),
        ("{split}_images/{number}.png", "{split}_xmls/{number}.xml", ""),
    ],
)
def test_xml_file_belongs_to_the_image_with_its_stem(shapes, images, labels, side):
    convert_shapes(shapes, f"set/{images}", f"set/{labels}", partial(format_voc, side=side))
    assert read_contents("set") == read_contents(shapes)


def test_difficult_object_is_marked_and_a_part_is_not_an_object(devkit):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    edit_second_object("<name>", f"<difficult>1</difficult>{part}<name>")
    _, val_set = read_dataset(devkit)
    first, second = val_set.records[:2]
    assert first.is_crowd.tolist() == first.is_difficult.tolist() == [False, True]
    assert second.is_difficult is None and "hand" not in val_set.classes


def test_no_break_space_does_not_make_a_second_class(devkit):
    edit_second_object("rectangle", "traffic\N{NO-BREAK SPACE}sign")
    assert read_dataset(devkit)[1].classes[-1] == "traffic sign"


def test_cvat_rotation_is_applied(devkit):
    attribute = "<attribute><name>rotation</name><value>90</value></attribute>"
    edit_second_object("</object>", f"<attributes>{attribute}</attributes></object>")
    assert read_dataset(devkit)[1].records[0].boxes_xyxy[1] == pytest.approx([55, 40, 65, 80])


@pytest.mark.parametrize(
    "old, new, pattern",
    [
        ("80</xmax>", "80,5</xmax>", "numbers.*v0.xml object 2"),
        ("80</xmax>", "nan</xmax>", "numbers.*v0.xml object 2"),
        ("rectangle", " ", "<name>.*v0.xml object 2"),
        ("</object>", "<bndbox/></object>", "exactly one <bndbox>.*v0.xml object 2"),
        ("<bndbox>", "<robndbox/></object><object><bndbox>", "angle.*v0.xml object 2"),
        ("</object>", "", "v0.xml: mismatched tag: line 5"),
    ],
)
def test_invalid_object_is_named(devkit, old, new, pattern):
    edit_second_object(old, new)
    assert re.search(pattern, get_read_error(devkit))


def test_code_page_is_read_only_if_it_is_declared(devkit):
    edit_second_object("rectangle", "矩形", "gb2312")
    assert re.search(r"v0\.xml.*as UTF-8", get_read_error(devkit))
    edit_second_object("rectangle", "矩形", "gb2312", '<?xml version="1.0" encoding="gb2312"?>')
    assert "矩形" in read_dataset(devkit)[1].classes
