"""The automatic validation split, disjointness, and the accounting of files."""

import random
import re
import shutil
from pathlib import Path

import pytest

from dab_tools.data import read_dataset
from dab_tools.data.records import compute_fingerprint, compute_image_keys
from tests.datasets import (
    count_images,
    format_coco,
    format_voc,
    format_yolo,
    get_file_names,
    get_read_error,
    get_skipped,
    remove_splits,
    write_coco,
    write_noise,
    write_text,
)
from tests.helpers import edit_json

BOXES = [[5, 5, 10, 10]]


# ---- The automatic validation split ----


def test_auto_split_is_stable_so_that_saved_runs_resume(dataset_copy):
    train_set, val_set = read_dataset(remove_splits(dataset_copy))
    assert get_file_names(val_set) == ["12.png", "9.png", "11.png"]
    assert compute_fingerprint(train_set, val_set).startswith("c3581685442f5138")


@pytest.mark.parametrize("seed", range(5))
def test_removing_an_image_moves_at_most_one_other(seed):
    names = [f"{index}.png" for index in range(13)]
    write_coco("set/labels.json", dict.fromkeys(names, BOXES))
    before = set(get_file_names(read_dataset("set")[1]))
    remaining = random.Random(seed).sample(names, 12)
    write_coco("set/labels.json", dict.fromkeys(remaining, BOXES))
    after = set(get_file_names(read_dataset("set")[1]))
    assert len((before ^ after).intersection(remaining)) <= 1


@pytest.mark.parametrize("seed", range(8))
def test_copies_stay_in_one_split(seed):
    rng = random.Random(seed)
    copies = [f"p{i}_jpg.rf.{rng.getrandbits(64):x}.png" for i in range(12) for _ in range(3)]
    write_coco("set/labels.json", dict.fromkeys(copies[rng.randrange(3) :], BOXES))
    shutil.copy(f"set/{copies[-1]}", f"set/{copies[3]}")  # p1 and p11 become one group
    train, val = ({name.split("_")[0] for name in get_file_names(s)} for s in read_dataset("set"))
    assert 2 <= len(val) <= 4 and not train & val
    assert ("p1" in val) == ("p11" in val)


@pytest.mark.parametrize("seed", range(8))
def test_both_splits_get_boxes_if_few_images_have_any(seed):
    labeled = random.Random(seed).sample(range(20), 2)
    write_coco("set/labels.json", {f"{i}.png": BOXES * (i in labeled) for i in range(20)})
    assert [split.count_boxes_by_class().sum() for split in read_dataset("set")] == [1, 1]


@pytest.mark.parametrize("sections", [["annotations"], ["annotations", "images"]])
def test_val_split_without_annotations_is_replaced_by_the_auto_split(dataset_copy, sections):
    edit_json(dataset_copy / "val.json", lambda data: data.update(dict.fromkeys(sections, [])))
    assert count_images(dataset_copy) == [10, 3]
    _, val_set = read_dataset(dataset_copy, both=False)
    assert get_file_names(val_set) == get_file_names(read_dataset(dataset_copy)[1])
    assert "no boxes" in get_read_error(dataset_copy, val_json="val.json")


# ---- Disjointness ----


@pytest.mark.parametrize("split", ["val", "test"])
def test_training_copy_of_an_evaluation_image_is_skipped(dataset_copy, split):
    write_coco(dataset_copy / "test.json", {"test/0.png": BOXES}, size=(128, 128))
    shutil.copy(dataset_copy / "train/7.png", dataset_copy / split / "0.png")
    train_set, val_set = read_dataset(dataset_copy)
    assert (len(train_set), len(val_set), val_set.is_training_data) == (12, 5, False)
    expected = {str(Path("train/7.png")): f"training images identical to a {split} image"}
    assert train_set.report["skipped"] == expected


def test_evaluation_alone_reports_copies(dataset_copy, capsys):
    shutil.copy(dataset_copy / "train/7.png", dataset_copy / "val/0.png")
    assert count_images(dataset_copy, both=False) == [0, 5]
    assert "1 training images are identical to a val image" in capsys.readouterr().out


@pytest.mark.parametrize("both", [True, False])
def test_val_split_that_equals_the_training_split_is_marked(dataset_copy, both):
    shutil.copytree(dataset_copy / "train", dataset_copy / "val", dirs_exist_ok=True)
    shutil.copy(dataset_copy / "train.json", dataset_copy / "val.json")
    train_set, val_set = read_dataset(dataset_copy, both=both)
    assert (len(train_set), len(val_set), val_set.is_training_data) == (13 * both, 13, True)


def test_roboflow_copies_in_declared_splits_are_reported(capsys):
    write_coco("set/train/a.json", dict.fromkeys(["a.png", "c.rf.1.png"], BOXES))
    write_coco("set/val/a.json", dict.fromkeys(["a.png", "c.rf.2.png"], BOXES))
    assert count_images("set") == [2, 2]
    assert re.search(r"1 of 2 .*Roboflow.*c\.rf\.2", capsys.readouterr().out)


@pytest.mark.parametrize(
    "options", [dict(split="train"), dict(train_json="labels.json", val_json="labels.json")]
)
def test_single_image_can_be_trained_and_evaluated_on(options):
    write_coco("set/labels.json", {"a.png": BOXES})
    assert re.search("one distinct image.*--split train", get_read_error("set"))
    train_set, val_set = read_dataset("set", **options)
    assert (len(train_set), len(val_set), val_set.is_training_data) == (1, 1, True)


def test_split_train_leaves_out_the_val_split(dataset_copy):
    assert count_images(dataset_copy, split="train") == [13, 13]


@pytest.mark.parametrize("parent", ["", "blood_test/"])
@pytest.mark.parametrize("train, other", [("train", "eval"), ("train_val", "testdata")])
def test_directory_of_unknown_role_is_not_trained_on(parent, train, other):
    names = [f"{parent}{directory}/{index}.png" for directory in (train, other) for index in (0, 1)]
    write_coco("set/labels.json", dict.fromkeys(names, BOXES))
    assert count_images("set") == [1, 1]
    assert [*map(Path, get_skipped("set"))] == [*map(Path, names[2:])]


@pytest.mark.parametrize("suffix", ["png", "bmp"])
def test_image_keys_identify_content_and_not_paths(suffix):
    write_coco("set/labels.json", {f"{index}.{suffix}": BOXES for index in range(4)})
    write_coco("moved/labels.json", {f"renamed.{suffix}": BOXES})
    shutil.copy(f"set/2.{suffix}", f"moved/renamed.{suffix}")
    keys, [key] = (compute_image_keys(read_dataset(name, "train")[0]) for name in ("set", "moved"))
    assert len(set(keys)) == 4 and keys[2] == key


# ---- Generated layouts ----


def write_random_layout(rng, root):
    """Write a dataset with copies, strays and overlaps. Return the labeled images by role."""
    format_name = rng.choice(["coco", "yolo", "voc"])
    is_declared = rng.random() < 0.5
    roles = ["train", *rng.sample(["val", "test", "eval"], rng.randint(0, 3))]
    image_template, label_template = rng.choice(
        [("{}", "{}"), ("images/{}", "labels/{}"), ("{}/images", "{}/labels")]
    )
    labeled = {}
    for role in roles:
        directory = f"day{len(labeled)}" if is_declared else role
        prefix = rng.choice(["", role])  # without one, the splits share their file names
        labeled[role] = []
        for index in range(rng.randint(5, 8)):
            name = f"{image_template.format(directory)}/{prefix}{index}.png"
            is_copy = index > 2 and rng.random() < 0.3
            write_noise(root / name, (8, 8), seed=f"shared{index}" if is_copy else None)
            if index > 2 and rng.random() < 0.2:
                continue  # no label
            labeled[role].append(name)
            stem = rng.choice([str.lower, str.upper])(f"{prefix}{index}")
            label = root / label_template.format(directory) / stem
            if format_name == "yolo":
                write_text(f"{label}.txt", format_yolo([(0, 32, 32, 64, 64)]))
            elif format_name == "voc":
                write_text(f"{label}.xml", format_voc([(0, 2, 2, 4, 4)], side=8))
    write_noise(root / "docs/logo.png")
    write_text(root / "README.txt", "A dataset.")

    lists = {role: list(names) for role, names in labeled.items() if role != "eval"}
    if is_declared and "val" in lists and rng.random() < 0.5:
        lists["train"] += lists["val"][:2]
    if format_name == "coco":
        whole = {"all": [name for names in labeled.values() for name in names]}
        for role, names in (lists if is_declared else whole).items():
            write_text(root / f"{role}.json", format_coco(dict.fromkeys(names, [[2, 2, 4, 4]])))
    elif is_declared:
        for role, names in lists.items():
            write_text(root / f"{role}.txt", "\n".join(names))
        if rng.random() < 0.5:
            entries = "".join(f"{role}: {role}.txt\n" for role in lists)
            write_text(root / "data.yaml", f"{entries}names: [thing]")
    return labeled


@pytest.mark.parametrize("seed", range(60))
def test_generated_layout_has_every_file_accounted_for_and_disjoint_splits(seed):
    root = Path("set")
    labeled = write_random_layout(random.Random(seed), root)
    train_set, val_set = read_dataset(root)
    report = train_set.report

    files = {name: split["files"] for name, split in report["splits"].items()}
    accounted = [*sum(files.values(), []), *report["skipped"], *report["declarations"]]
    assert sorted(root / name for name in accounted) == sorted(root.rglob("*.*"))

    def hash_images(names):
        return {hash((root / name).read_bytes()) for name in names if name.endswith(".png")}

    train, val, test = (hash_images(files[name]) for name in ("train", "val", "test"))
    train_targets, val_targets = (
        {hash(Path(record.path).read_bytes()) for record in split.records if record.has_boxes()}
        for split in (train_set, val_set)
    )
    expected = {role: hash_images(labeled.get(role, [])) for role in ("train", "val", "test")}
    assert not train_targets & (val | test) and expected["test"] <= test
    if "val" in labeled:
        assert (train_targets, val_targets) == (expected["train"] - val - test, expected["val"])
    else:
        assert train_targets | val_targets == expected["train"] - test and not train & val
    label_stems = {path.stem.lower() for path in root.rglob("*") if path.suffix != ".png"}
    for record in train_set.records + val_set.records:
        assert record.has_boxes() or Path(record.path).stem not in label_stems
