"""Listing a dataset's files, and finding the image that a name refers to."""

import re
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest

from dab_tools.data.files import list_files
from dab_tools.data.images import OUTPUT_SIGNATURE
from tests.datasets import (
    count_images,
    get_read_error,
    read_contents,
    remove_splits,
    write_decoys,
    write_noise,
    write_text,
)
from tests.helpers import edit_json, requires_posix


@pytest.fixture
def root(dataset_copy):
    return remove_splits(dataset_copy)


def rename_images(root, get_name):
    def rename(data):
        for entry in data["images"]:
            entry["file_name"] = get_name(entry["file_name"])

    edit_json(root / "labels.json", rename)


@pytest.mark.parametrize("decoys", ["train", "images", "other/data"])
def test_path_as_written_takes_precedence(root, decoys):
    expected = read_contents(root)
    write_decoys(root / "data", root / decoys)
    (root / "labels.json").rename(root / "data/train_labels.json")
    assert read_contents(root) == expected


def test_path_outside_the_dataset_is_followed_and_printed(root, capsys):
    expected = read_contents(root)
    write_decoys(root / "data", root / "json/data")
    rename_images(root, lambda name: f"..\\data\\{name}")
    (root / "labels.json").rename(root / "json/labels.json")
    assert read_contents(root / "json") == expected
    assert f"outside the dataset: {(root / 'data').resolve()}" in capsys.readouterr().out


def test_identical_candidates_are_one_file_and_different_ones_are_an_error(root):
    expected = read_contents(root)
    shutil.copytree(root / "data", root / "backup")
    assert read_contents(root) == expected
    write_noise(root / "backup/3.png")
    assert re.search(r"--images.*backup.3\.png and data.3\.png", get_read_error(root))
    assert read_contents(root, images="data") == expected


@pytest.mark.parametrize("directory", ["masks", "SegmentationClass/train", "ground_truth", "val"])
def test_missing_image_is_not_replaced_by_a_mask_or_from_another_split(root, directory):
    expected = read_contents(root)
    (root / "labels.json").rename(root / "train.json")
    write_decoys(root / "data", root / directory)
    assert read_contents(root) == expected
    (root / "data/3.png").unlink()
    assert re.search(r"missing.*3\.png", get_read_error(root))


def test_directory_named_masks_can_be_chosen(root):
    (root / "data").rename(root / "masks")
    assert "--images" in get_read_error(root)
    assert count_images(root, images="masks") == [10, 3]


def test_prediction_output_is_not_a_candidate(root):
    expected = read_contents(root)
    write_noise(root / "output/3.png", format="JPEG", comment=OUTPUT_SIGNATURE)
    assert read_contents(root) == expected


@pytest.mark.parametrize(
    "url", ["/data/local-files/?d=my%20set/{}", "https://example.org/my/{}?expires=1"]
)
def test_url_refers_to_the_file_that_it_ends_in(root, url):
    for path in list((root / "data").iterdir()):
        path.rename(path.with_name(f"e\N{COMBINING ACUTE ACCENT} {path.name}"))
    rename_images(root, lambda name: url.format(quote(f"é {name}")))
    assert count_images(root) == [10, 3]


def test_file_name_with_another_suffix_is_missing(root):
    rename_images(root, lambda name: name.replace(".png", ".jpg"))
    assert re.search(r"13 images missing.*0\.jpg", get_read_error(root))


def test_hidden_files_and_run_directories_are_not_listed():
    names = ["a.png", "._a.png", ".cache/a.png", "run/settings.json", "run/last.pt"]
    for name in [*names, "eval/dataset.json", "eval/log.jsonl"]:
        write_text(Path("set", name), "")
    assert list_files(Path("set")) == ["a.png"]


@requires_posix
def test_links_are_followed_and_cycles_terminate(shapes, dataset_copy):
    (dataset_copy / "val").rename("elsewhere")
    (dataset_copy / "val").symlink_to("../elsewhere")
    for index in range(8):
        (dataset_copy / f"train/loop{index}").symlink_to("..")
        (dataset_copy / f"val/loop{index}").symlink_to(dataset_copy / "train")
    assert len(list_files(dataset_copy)) == 20
    assert read_contents(dataset_copy) == read_contents(shapes)
