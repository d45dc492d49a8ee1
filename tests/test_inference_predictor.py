"""--predict on images: input selection, output files and interruption."""

import json
import os
import re
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dab_detr import detect, load
from dab_tools.hooks import Hooks
from dab_tools.inference import predictor
from tests.helpers import CPU_FLAGS, get_cli_error, requires_posix, run_cli, truncate_file


@pytest.fixture
def flags(finished_run):
    return make_predict_flags(finished_run)


def make_predict_flags(weights):
    return [*CPU_FLAGS, f"--weights={weights}", "--threshold=0", "--out=output", "--predict"]


def read_detections(directory="output"):
    return json.loads(Path(directory, "detections.json").read_text())


def read_file_names(directory="output"):
    return list(dict.fromkeys(record["file"] for record in read_detections(directory)))


def raise_in_second_group(monkeypatch, error):
    def find(*args):
        if next(call_indices) == 1:
            raise error
        return original_find(*args)

    call_indices = count()
    original_find = Hooks.find
    monkeypatch.setattr(Hooks, "find", find)


def test_images_with_equal_names_get_separate_outputs(flags, shapes):
    run_cli(*flags, shapes / "val", shapes / "train/0.png")
    assert len(read_file_names()) == len(list(Path("output").glob("*.jpg"))) == 6
    for record in read_detections():
        x, y, w, h = record["bbox"]
        assert x >= 0 and y >= 0 and max(x + w, y + h) <= 128
        assert record["class"] in ("ellipse", "rectangle", "triangle")


def test_an_existing_output_is_not_overwritten(flags, shapes):
    Path("output").mkdir()
    Path("output/0000_0.jpg").write_text("user content")
    assert "0000_0.jpg" in get_cli_error(*flags, shapes / "val")
    assert Path("output/0000_0.jpg").read_text() == "user content"


def test_a_missing_input_is_rejected(flags):
    assert "none.jpg does not exist" in get_cli_error(*flags, "none.jpg")


def test_a_scan_skips_outputs_hidden_directories_and_a_damaged_file(flags, shapes, capsys):
    shutil.copytree(shapes / "val", "images")
    shutil.copytree(shapes / "val", ".cache")
    truncate_file(Path("images/2.png"))
    for directory in ("first", "second"):
        run_cli(*flags, ".", "--out", directory)
        assert [Path(name).stem for name in read_file_names(directory)] == ["0", "1", "3", "4"]
        assert re.search(r"(?s)1 of 5.*2\.png", capsys.readouterr().out)


def test_a_glob_pattern_is_expanded(flags, shapes):
    shutil.copytree(shapes / "val", "images [new]")
    Path("images [new]/readme.txt").touch()
    assert "No file matches the pattern" in get_cli_error(*flags, "images [new]/*.jpg")
    run_cli(*flags, "images [new]/*")
    assert len(read_file_names()) == 5


def test_boxes_of_a_large_image_equal_those_of_detect(flags, finished_run, shapes):
    Image.open(shapes / "val/0.png").resize((1500, 1100)).save("large.png")
    run_cli(*flags, "large.png")
    [expected] = detect(load(finished_run), ["large.png"], threshold=0)
    x, y, w, h = np.transpose([record["bbox"] for record in read_detections()])
    np.testing.assert_allclose(np.c_[x, y, x + w, y + h], expected["boxes"], atol=0.01)


def test_boxes_of_a_108_megapixel_jpeg_are_in_its_own_pixels(flags):
    Image.new("L", (12000, 9000), 90).save("large.jpg")
    Image.new("L", (120, 90), 90).save("small.jpg")
    run_cli(*flags, "large.jpg", "small.jpg")
    large, small = np.split(np.array([record["bbox"] for record in read_detections()]), 2)
    np.testing.assert_allclose(large, 100 * small, atol=1)


def test_the_long_side_of_a_drawing_is_clamped(flags):
    for width in (100, 800, 2000):
        Image.new("RGB", (width, width // 2)).save(f"{width}.png")
    run_cli(*flags, "100.png", "800.png", "2000.png")
    sizes = [Image.open(path).size for path in sorted(Path("output").glob("*.jpg"))]
    assert sizes == [(640, 320), (800, 400), (1024, 512)]


def test_no_detections_give_an_empty_list(flags, shapes):
    run_cli(*flags, shapes / "val", "--threshold=1")
    assert read_detections() == []


def test_outputs_do_not_depend_on_the_worker_count(flags, shapes):
    outputs = []
    for workers in (0, 3):
        run_cli(*flags, shapes, f"--workers={workers}", f"--out={workers}")
        outputs.append({path.name: path.read_bytes() for path in Path(str(workers)).iterdir()})
    assert outputs[0] == outputs[1] and len(outputs[0]) == 19


@pytest.mark.parametrize("max_pixels, expected", [(10**8, 8), (3 * 128**2, 3), (100, 0)])
def test_large_images_limit_the_decoding_workers(flags, shapes, monkeypatch, max_pixels, expected):
    def record_workers(function, jobs, device_config):
        worker_counts.append(device_config.workers)
        return (function(job) for job in jobs)

    worker_counts = []
    monkeypatch.setattr(predictor, "MAX_DECODED_PIXELS", max_pixels)
    monkeypatch.setattr(predictor, "prefetch", record_workers)
    run_cli(*flags, shapes / "val/0.png", "--workers=8")
    assert worker_counts[0] == expected


def test_a_multipage_tiff_is_reported_but_a_camera_mpo_is_not(flags, capsys):
    image = Image.new("RGB", (64, 48))
    image.save("pages.tif", save_all=True, append_images=[image])
    image.save("camera.jpg", "MPO", save_all=True, append_images=[image])
    run_cli(*flags, "pages.tif", "camera.jpg")
    assert re.findall(r"(\S+) has several frames", capsys.readouterr().out) == ["pages.tif"]
    assert read_file_names() == ["pages.tif", "camera.jpg"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "error, raised", [(KeyboardInterrupt, SystemExit), (ZeroDivisionError, ZeroDivisionError)]
)
def test_an_exception_keeps_completed_images(flags, shapes, monkeypatch, workers, error, raised):
    raise_in_second_group(monkeypatch, error)
    with pytest.raises(raised):
        run_cli(*flags, shapes, f"--workers={workers}")
    assert len(read_file_names()) == len(list(Path("output").glob("*.jpg"))) == 16
    assert len(read_detections()) == 16 * 6


def test_a_write_error_in_a_worker_is_reported(flags, shapes, monkeypatch):
    def write_jpeg(image, path):
        if path.name.startswith("0003"):
            raise OSError("No space left on device")

    monkeypatch.setattr(predictor, "write_jpeg", write_jpeg)
    assert "0003_3.jpg: No space" in get_cli_error(*flags, shapes / "val", "--workers=2")
    assert [Path(name).stem for name in read_file_names()] == ["0", "1", "2"]


@requires_posix
def test_a_failed_append_leaves_valid_json():
    import resource

    path = Path("list.json")
    for records in ([], [{"a": 1}, {"a": 2}], [], [{"a": 3}]):
        predictor.extend_json_list(path, records)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(path) + 20, limits[1]))
    try:
        with pytest.raises(OSError):
            predictor.extend_json_list(path, [{"a": 4}] * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads(path.read_text()) == [{"a": 1}, {"a": 2}, {"a": 3}]
