"""COCO JSON: layouts, the choice of files, and invalid entries."""

import json
import re
import shutil
from pathlib import Path

import pytest

from dab_tools.data import read_dataset
from tests.datasets import (
    count_images,
    get_read_error,
    get_skipped,
    read_contents,
    remove_splits,
    write_coco,
)
from tests.helpers import TINY_FLAGS, edit_json, get_cli_error, run_cli, truncate_file

BOXES = [[5, 5, 10, 10]]
RLE = {"counts": [0, 128 * 128], "size": [128, 128]}


@pytest.mark.parametrize(
    "json_template, image_template, prefix",
    [
        ("annotations/instances_{}2014.json", "images/{}2014", ""),
        ("{}/_annotations.coco.json", "{}", ""),
        ("{}/labels.json", "{}/data", "C:\\Users\\me\\images\\"),
        ("annotations/instances_{}.json", "images/{}", "../../../"),
        ("export/{}_set.json", "export/{}", "/data/upload/3/"),
    ],
)
def test_layouts_and_spellings_give_the_same_dataset(shapes, json_template, image_template, prefix):
    for offset, (split, word) in enumerate([("train", "Training"), ("val", "valid")]):
        data = json.loads((shapes / f"{split}.json").read_text())
        for entry in data["images"]:
            entry.update(id=str(entry["id"]), file_name=prefix + entry["file_name"].upper())
            entry["width"] = None
        for entry in data["annotations"]:
            entry.update(image_id=float(entry["image_id"]), bbox=[*map(str, entry["bbox"])], id=0)
            entry["category_id"] = (entry["category_id"] + offset) % 3
        renumbered = [entry | {"id": (entry["id"] + offset) % 3} for entry in data["categories"]]
        data["categories"] = [{"id": 9, "name": "shape"}]
        data["categories"] += [entry | {"supercategory": "shape"} for entry in renumbered] * 2
        data["categories"][1]["name"] += " " * offset
        shutil.copytree(shapes / split, Path("new", image_template.format(word)))
        path = Path("new", json_template.format(word))
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(data), encoding="utf-16")
    assert read_contents("new") == read_contents(shapes)
    assert read_dataset("new")[1].classes == ["ellipse", "rectangle", "triangle"]


@pytest.fixture
def coco(shapes):
    for root in (Path("coco"), Path("coco/images/mini")):
        (root / "annotations").mkdir(parents=True)
        for split in ("train", "val"):
            shutil.copytree(shapes / split, root / f"{split}2017")
            shutil.copy(shapes / f"{split}.json", root / f"annotations/instances_{split}2017.json")
            (root / f"annotations/instances_{split}2014.json").write_text('{"images": [')
    return Path("coco")


def test_official_2017_files_take_precedence_over_other_years_and_subsets(shapes, coco):
    assert read_contents(coco) == read_contents(shapes)
    assert "images/mini/train2017/0.png" in map(Path.as_posix, map(Path, get_skipped(coco)))


def test_evaluation_needs_neither_training_images_nor_a_valid_training_file(coco):
    shutil.rmtree(coco / "train2017")
    truncate_file(coco / "annotations/instances_train2017.json")
    assert count_images(coco, both=False) == [0, 5]


def test_damaged_test_file_stops_training_because_its_images_are_unknown(dataset_copy):
    (dataset_copy / "test.json").write_text('{"images": [')
    assert "test.json is truncated" in get_read_error(dataset_copy)
    assert count_images(dataset_copy, both=False) == [0, 5]


def test_test_dev_is_read_without_annotations(coco):
    write_coco(coco / "test2017/unused.json", {"a.png": [], "b.png": []})
    path = (coco / "test2017/unused.json").rename(coco / "annotations/image_info_test-dev2017.json")
    edit_json(path, lambda data: data.pop("annotations"))
    edit_json(path, lambda data: data["categories"][0].update(supercategory="thing"))
    _, test_set = read_dataset(coco, "test", both=False)
    assert (len(test_set), test_set.is_annotated, test_set.category_ids) == (2, False, {"thing": 1})


def test_two_candidate_files_are_named_with_the_flag_that_chooses(shapes, dataset_copy):
    for split in ("train", "val"):
        shutil.copy(dataset_copy / f"{split}.json", dataset_copy / f"{split}_copy.json")
    assert re.search("train.json, train_copy.json.*--train-json", get_read_error(dataset_copy))
    assert "--val-json" in get_read_error(dataset_copy, train_json="train.json")
    chosen = read_contents(dataset_copy, train_json="train.json", val_json="export/val.json")
    assert chosen == read_contents(shapes)


def test_file_of_unknown_role_is_skipped_until_it_is_chosen(dataset_copy):
    (dataset_copy / "val.json").unlink()
    write_coco(dataset_copy / "eval.json", {"a.png": BOXES, "b.png": BOXES})
    assert {"eval.json", "a.png", "b.png"} <= get_skipped(dataset_copy).keys()
    assert count_images(dataset_copy, val_json="eval.json") == [13, 2]


def test_other_json_files_are_skipped(shapes, dataset_copy):
    (dataset_copy / "train_log.json").write_text('{"step": 1}\n{"step": 2}\n')
    (dataset_copy / "instances_val_results.json").write_text("[]")
    (dataset_copy / "empty.json").touch()
    assert read_contents(dataset_copy) == read_contents(shapes)


def test_single_file_is_split_by_the_directories_of_its_images():
    counts = {"train": 4, "val": 3, "test": 2, "eval": 1}
    names = [f"{split}/{index}.png" for split, count in counts.items() for index in range(count)]
    write_coco("set/labels.json", dict.fromkeys(names, BOXES))
    assert count_images("set") == [4, 3]
    assert count_images("set", split="test") == [4, 2]
    assert [*map(Path, get_skipped("set"))] == [Path("eval/0.png")]


@pytest.mark.parametrize("split", ["val", "test"])
def test_split_is_removed_from_the_file_that_it_was_cut_from(dataset_copy, split):
    def keep_two(data):
        data["images"] = data["images"][:2]
        data["annotations"] = [entry for entry in data["annotations"] if entry["image_id"] < 2]

    root = remove_splits(dataset_copy)
    edit_json(Path(shutil.copy(root / "labels.json", root / f"{split}.json")), keep_two)
    assert count_images(root, split=split) == [11, 2]
    assert not read_dataset(root, split, both=False)[1].is_training_data


def test_val_json_evaluates_all_of_a_single_file(dataset_copy):
    root = remove_splits(dataset_copy)
    assert count_images(root, both=False, val_json="labels.json") == [0, 13]


def test_run_with_images_elsewhere_resumes_from_another_directory(dataset_copy, monkeypatch):
    Path("labels").mkdir()
    for name in ("train.json", "val.json"):
        shutil.move(dataset_copy / name, "labels")
    assert "--images" in get_cli_error("--coco=labels")
    run_cli(*TINY_FLAGS, "--coco=labels", "--images=export", "--epochs=1", "--out=run")
    monkeypatch.chdir("run")
    run_cli("--resume=.", "--epochs=2")
    assert len(Path("log.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    "section, change, pattern",
    [
        ("annotations", dict(category_id=77), "77"),
        ("annotations", dict(image_id=404), "404"),
        ("annotations", dict(iscrowd=1), "crowd"),
        ("annotations", dict(bbox=[0.1, 0.1, 0.5, 0.5]), "pixels"),
        ("annotations", dict(bbox=[1, 2, 3]), "width, height"),
        ("annotations", dict(bbox=[10, 10, 20, 10, 0.5]), "angle.*axis-aligned"),
        ("annotations", dict(angle=30), "angle.*axis-aligned"),
        ("annotations", dict(bbox=None, segmentation=RLE), "masks without a bbox"),
        ("images", dict(id=1), "id 1"),
        ("images", dict(file_name="gone.png"), "missing.*gone.png"),
        ("images", dict(file_name="0.png"), "listed twice"),
        ("images", dict(file_name=7), "int"),
        ("images", dict(width=256), "set them to 0.*256"),
        ("categories", dict(id=0), "id 0"),
        ("categories", dict(name=None), "without a name"),
    ],
)
def test_invalid_entries_are_named(dataset_copy, section, change, pattern):
    path = dataset_copy / "train.json"
    edit_json(path, lambda data: [entry.update(change) for entry in data[section]])
    assert re.search(f"train.json.*{pattern}", get_read_error(dataset_copy))


def test_all_errors_are_counted_in_one_message(dataset_copy):
    for name in ("train/1.png", "train/2.png", "val/3.png"):  # train/3.png must not replace it
        (dataset_copy / name).unlink()
    edit_json(dataset_copy / "train.json", lambda d: d["annotations"][0].update(category_id=77))
    pattern = r"2 images missing.*77.*val.json has 1 images missing"
    assert re.search(pattern, get_cli_error("--coco", dataset_copy))


@pytest.mark.parametrize(
    "content, pattern",
    [
        (b"", "is empty"),
        (b'{"images": [{"id": 1', "is truncated"),
        (b'{"images": [{"file_name": "\xe9.png"}]}', "save the file as UTF-8"),
        (b'{"images": [], "annotations": [{"bbox": []}]}', "no list of categories"),
    ],
)
def test_damaged_file_is_named(dataset_copy, content, pattern):
    (dataset_copy / "val.json").write_bytes(content)
    assert re.search(f"val.json.*{pattern}", get_read_error(dataset_copy))


@pytest.mark.parametrize(
    "path, pattern",
    [
        ("nowhere", "nowhere is missing"),
        ("exp*", r"\* was not expanded"),
        ("export/val", "no labels.*JSON"),
        ("export/train.json", "is a file.*--train-json"),
    ],
)
def test_invalid_dataset_path_is_named(dataset_copy, path, pattern):
    assert re.search(pattern, get_read_error(path))


def test_tilde_is_expanded(dataset_copy, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    assert count_images("~/export", val_json="~/export/val.json") == [13, 5]
