"""YOLO text gives the same dataset as COCO JSON."""

import re
import shutil
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from dab_tools.data import annotations, read_dataset
from dab_tools.data.images import OUTPUT_SIGNATURE
from tests.datasets import (
    convert_shapes,
    count_images,
    format_voc,
    format_yolo,
    get_file_names,
    get_read_error,
    get_skipped,
    read_contents,
    write_noise,
    write_text,
)

NAMES = "names: [ellipse, rectangle, triangle]\n"
CLASS_LINES = "ellipse\r\nrectangle\r\ntriangle\r\n"
IMAGES = "set/images/{split}/{number}.png"
LABELS = "set/labels/{split}/{number}.txt"
ROW = "0 0.5 0.5 0.2 0.2"


@pytest.fixture
def root(shapes):
    convert_shapes(shapes, IMAGES, LABELS, format_yolo)
    write_text("set/data.yaml", f"train: images/train\nval: images/val\n{NAMES}")
    return Path("set")


# ---- Declarations ----


@pytest.mark.parametrize(
    "entries",
    [
        "train: ../images/train\nval: ../images/val\ntest: ../images/test",
        "train: old-name/images/train\nvalid: old-name/images/val/",
        "path: /content/gone\ntrain: images/train\nval: [images/val]\ntest:",
        "train: C:\\sets\\old\\images\\train\nval: C:\\sets\\old\\images\\val",
        "train: images\nval: images/val",
        "train: images/train",
        "",
    ],
)
def test_entries_are_relocated_within_their_split(shapes, root, entries):
    write_text(root / "data.yaml", f"{entries}\n{NAMES}")
    assert read_contents(root) == read_contents(root / "data.yaml") == read_contents(shapes)


@pytest.mark.parametrize("entries", ["train: images/trian", "train: images/train\nval: val/images"])
def test_entry_that_does_not_exist_is_an_error(root, entries):
    write_text(root / "data.yaml", f"{entries}\n{NAMES}")
    assert f"{entries.split()[-1]} does not exist" in get_read_error(root)


def test_entry_outside_the_dataset_is_used_as_written(root, capsys):
    write_noise("other/images/val/new.png")
    write_text("other/labels/val/new.txt", ROW)
    write_text(root / "data.yaml", f"train: images/train\nval: ../other/images/val\n{NAMES}")
    assert get_file_names(read_dataset(root)[1]) == ["new.png"]
    assert re.search("val is outside the dataset: .*other", capsys.readouterr().out)


def test_data_yaml_may_be_in_another_directory(shapes, root):
    write_text("configs/a.yaml", f"path: ../set\ntrain: images/train\nval: images/val\n{NAMES}")
    assert read_contents("configs/a.yaml") == read_contents(shapes)


def test_two_configs_are_named(root):
    shutil.copy(root / "data.yaml", root / "old.yaml")
    assert re.search("data.yaml, old.yaml.*--data", get_read_error(root))


@pytest.mark.parametrize(
    "val_list, files",
    [
        ("valid.txt", {}),
        ("b.txt", {"data.yaml": f"train: train.txt\nval: b.txt\n{NAMES}"}),
        (
            "test.txt",
            {
                "obj.data": "train = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names",
                "coco.names": "person\nbicycle\ncar",
            },
        ),
    ],
)
def test_image_lists_define_the_splits(shapes, val_list, files):
    stem = "set/obj/{split[0]}{number}"
    convert_shapes(shapes, f"{stem}.png", f"{stem}.txt", format_yolo)
    write_text("set/train.txt", "".join(f"data/obj/t{number}.png\n" for number in range(13)))
    write_text(f"set/{val_list}", "".join(f"./obj/v{number}.png\r\n" for number in range(5)))
    for name, text in (files | {"obj.names": CLASS_LINES}).items():
        write_text(f"set/{name}", text)
    assert read_contents("set") == read_contents(shapes)


@pytest.mark.parametrize(
    "text, pattern",
    [
        ("nc: 3\nnames: [a b, c]", "class count is 3, but there are 2 names"),
        ("", "expected the entries"),
        ("names: [a, b", "flow sequence"),
        ("names: a, b, c", "must be a list"),
        (f"val: images/val\nvalid: images/train\n{NAMES}", "`valid` is the second entry"),
    ],
)
def test_invalid_data_yaml_is_named(root, text, pattern):
    write_text(root / "data.yaml", text)
    assert re.search(f"data.yaml.*{pattern}", get_read_error(root))


def test_reading_executes_and_writes_nothing(root):
    code = "download: |\n  open('ran', 'w')\nx: !!python/object/apply:os.mkdir [ran]"
    write_text(root / "data.yaml", NAMES + code)
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert count_images(root) == [13, 5]
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


# ---- Class names ----


@pytest.mark.parametrize("names", [["01", "001", "010"], ["yes", "null", "1.10"]])
def test_class_names_stay_text(root, names):
    write_text(root / "data.yaml", f"names: [{', '.join(names)}]")
    assert read_dataset(root)[0].classes == names


def test_classes_without_names_are_named_by_index(root):
    (root / "data.yaml").unlink()
    assert read_dataset(root)[0].classes == ["0", "1", "2"]


def test_each_directory_may_have_its_own_class_file(root):
    (root / "data.yaml").unlink()
    write_text(root / "labels/train/classes.txt", "a\nb\nc")
    write_text(root / "labels/val/classes.txt", "c\nb\na")
    write_text(root / "labels/val/0.txt", ROW)
    _, val_set = read_dataset(root)
    assert [val_set.classes[label] for label in val_set.records[0].labels] == ["c"]


def test_two_class_files_that_differ_are_named(root):
    (root / "data.yaml").unlink()
    write_text(root / "obj.names", CLASS_LINES)
    write_text(root / "coco.names", "person\nbicycle\ncar")
    assert re.search(r"coco\.names and .*obj\.names", get_read_error(root))


# ---- Pairing ----


@pytest.mark.parametrize(
    "images, labels",
    [
        ("{split}/images/{number}.jpg", "{split}/labels/{number}.txt"),  # PNGs named .jpg
        ("{split}/É{number}.v2.PNG", "{split}/e\N{COMBINING ACUTE ACCENT}{number}.v2.txt"),
        ("{split}/{number}.png", "{split}/{number}.png.txt"),
        ("{split}/frames/{number}.png", "{split}/boxes/{number}.txt"),
        ("images/{split}/clip/{number}.png", "Labels/{split}/clip/{number}.txt"),
    ],
)
def test_directory_names_define_the_splits_without_a_declaration(shapes, images, labels):
    convert_shapes(shapes, f"set/{images}", f"set/{labels}", format_yolo)
    write_text("set/classes.txt", CLASS_LINES, "utf-8-sig")
    write_text("set/README.txt", "Three shapes, in 18 images.")
    assert read_contents("set") == read_contents(shapes)


def test_images_may_be_in_another_directory(shapes, root):
    shutil.move(root / "images", "frames")
    assert "--images" in get_read_error(root)
    assert read_contents(root, images="frames") == read_contents(shapes)


def test_image_copies_among_the_labels_do_not_take_their_boxes(shapes, root):
    shutil.copytree(root / "images/train", root / "labels/train", dirs_exist_ok=True)
    assert read_contents(root) == read_contents(shapes)


def test_two_label_files_that_differ_are_named(root):
    write_text(root / "images/val/0.txt", ROW)
    assert re.search(r"images.val.0\.txt and labels.val.0\.txt", get_read_error(root))


@pytest.mark.parametrize("label_file", ["labels/val/new.txt", "xml/NEW.xml", "labelme/new.json"])
def test_image_is_background_only_if_no_label_file_has_its_stem(root, label_file):
    write_noise(root / "images/train/new.png")
    assert not read_dataset(root)[0].records[-1].has_boxes()
    write_text(root / label_file, "")
    assert "has its stem" in get_skipped(root)[str(Path("images/train/new.png"))]


def test_prediction_output_is_not_background(root):
    write_noise(root / "images/val/output/frame.jpg", comment=OUTPUT_SIGNATURE)
    assert list(get_skipped(root).values()) == ["outputs of --predict"]


def test_a_few_labels_without_images_are_skipped_and_many_are_an_error(root):
    (root / "images/train/1.png").unlink()
    assert get_skipped(root) == {str(Path("labels/train/1.txt")): "labels without an image"}
    for number in range(2, 6):
        (root / f"images/train/{number}.png").unlink()
    assert "5 images missing" in get_read_error(root)


def test_empty_val_directory_is_replaced_by_the_auto_split(root):
    for path in list(root.glob("*/val/*")):
        path.unlink()
    assert count_images(root) == [10, 3]


def test_declaration_chooses_between_formats_and_otherwise_both_are_named(shapes, root):
    convert_shapes(shapes, IMAGES, "set/xml/{split}/{number}.xml", format_voc)
    assert read_dataset(root)[0].report["format"] == "YOLO text"
    shutil.copy(shapes / "train.json", root)
    assert re.search("train.json and data.yaml.*--train-json", get_read_error(root))
    (root / "data.yaml").unlink()
    assert read_dataset(root)[0].report["format"] == "COCO JSON"
    (root / "train.json").unlink()
    assert re.search(r"YOLO and VOC.*0\.txt and .*0\.xml", get_read_error(root))


# ---- Rows ----


@pytest.mark.parametrize("decoded_count", [2, 10])
def test_boxes_scale_with_the_exif_transposed_size(root, monkeypatch, decoded_count):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_noise(root / "images/val/4.png", (100, 200), exif=exif)
    write_text(root / "labels/val/4.txt", "1 0.5 0.25 0.2 0.1")
    monkeypatch.setattr(annotations, "CHECKED_FIRST", decoded_count)
    assert read_dataset(root)[1][4][1]["boxes"].tolist() == [[80, 20, 120, 30]]


@pytest.mark.parametrize(
    "row, entry",
    [
        ("1 0.25 0.5 0.5 0.25 0.75 0.5 0.5 0.75", ""),
        ("1.0\t5e-1 0.5 0.5 0.5 ", ""),
        ("1 0.5 0.5 0.5 0.5 0.3 0.3 0.6 0.7", "kpt_shape: [2, 2]"),
        ("1 0.5 0.5 0.5 0.5 0.25 0.25 0.75 0.75", "task: segment"),
    ],
)
def test_polygons_and_poses_give_their_boxes(root, row, entry):
    write_text(root / "data.yaml", NAMES + entry)
    write_text(root / "labels/val/0.txt", f"\n{row}\n\n")
    assert read_dataset(root)[1][0][1]["boxes"].tolist() == [[32, 32, 96, 96]]


@pytest.mark.parametrize(
    "row, cause",
    [
        ("0 64 64 20 20", "pixels"),
        ("3 0.5 0.5 0.2 0.2", "not among the 3 names"),
        ("-1 0.5 0.5 0.2 0.2", "not an integer"),
        ("0 0.5 0.5 0.2", "4 numbers"),
        ("0 0.5 0.5 0.2 0.2 0.9", "score or an angle"),
        ("0 0,5 0,5 0,2 0,2", "not numbers"),
        ("0 nan 0.5 0.2 0.2", "not finite"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.5", "kpt_shape"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 1 0 0 0", "kpt_shape"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 2 0.55 0.5 2", "kpt_shape"),
    ],
)
def test_invalid_row_is_named_with_its_file_and_line(root, row, cause):
    write_text(root / "labels/val/2.txt", f"{ROW}\n\n{row}\n")
    assert re.search(rf"{cause}.*val.2\.txt line 3", get_read_error(root))


def test_corners_instead_of_centers_are_rejected(shapes):
    def format_corners(objects):
        return format_yolo([(label, x - w / 2, y - h / 2, w, h) for label, x, y, w, h in objects])

    convert_shapes(shapes, IMAGES, LABELS, format_corners)
    assert "top-left corners" in get_read_error("set")
