"""Drawing boxes, text labels, masks and grids."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

from dab_detr import InputError
from dab_tools import draw_detections
from dab_tools.visualization import drawing
from dab_tools.visualization.drawing import Box, Tile, draw_tile, get_color

DETECTIONS = {
    "boxes": torch.tensor([[50.0, 40, 150, 90]]),
    "labels": torch.tensor([2]),
    "scores": torch.tensor([0.9]),
}


def test_a_detection_is_drawn_at_its_coordinates_on_a_copy():
    image = Image.new("RGB", (200, 100))
    result = draw_detections(image, DETECTIONS, long_side=400)
    assert result.getpixel((299, 150)) == ImageColor.getrgb(get_color(2))
    assert result.getpixel((200, 150)) == (0, 0, 0) and not image.getbbox()
    assert result == draw_detections(np.asarray(image), DETECTIONS, ["0", "1", "2"], long_side=400)


def test_a_list_of_detections_is_rejected():
    with pytest.raises(InputError, match="dict of one image, got list"):
        draw_detections(Image.new("RGB", (200, 100)), [DETECTIONS])


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_sample_is_drawn_with_its_box_and_mask(has_mask):
    pixels = torch.zeros(1, 3, drawing.MAX_ROW_HEIGHT, 801, dtype=torch.uint8)
    target = {"boxes": torch.tensor([[0.5, 0.5, 0.5, 0.5]]), "labels": torch.tensor([0])}
    if has_mask:
        target["masks"] = torch.zeros(1, *pixels.shape[2:], dtype=torch.bool)
        target["masks"][0, 300:400, 300:400] = True
    grid = drawing.draw_samples([(pixels, target)], ["cat"])
    assert grid.getpixel((600, 350)) == ImageColor.getrgb(get_color(0))
    assert grid.getpixel((350, 350))[0] == (140 if has_mask else 0)
    assert grid.getpixel((450, 350)) == (0, 0, 0)


def test_the_first_12_classes_have_distinct_colors():
    colors = np.array([ImageColor.getrgb(get_color(label)) for label in range(12)])
    distances = np.linalg.norm(colors[:, None] - colors, axis=-1)
    assert np.sort(distances)[:, 1].min() > 60


@pytest.mark.parametrize("coordinate", [0.0, 0.99])
def test_a_label_at_the_border_is_not_clipped(coordinate):
    def count_text_pixels(coordinate):
        box = Box(np.array([coordinate] * 4), 1, "a long name")
        result = draw_tile(Tile(Image.new("RGB", (9, 9), "white"), [box]), (200, 200))
        return (np.asarray(result).sum(axis=-1) < 150).sum()

    assert count_text_pixels(coordinate) == pytest.approx(count_text_pixels(0.4), rel=0.2) != 0


def test_dense_labels_do_not_overlap_and_include_every_class(monkeypatch):
    pasted = []
    image = Image.new("RGB", (400, 300))
    monkeypatch.setattr(image, "paste", lambda patch, xy: pasted.append((patch, *xy)))
    corners = np.random.default_rng(0).uniform(0, 0.97, (700, 2))
    boxes = [Box(np.r_[xy, xy + 0.03], 0, "seed") for xy in corners]
    boxes.append(Box(np.array([0.5, 0.5, 0.6, 0.6]), 1, "a rare class"))
    pixel_boxes = [(box.xyxy * (image.size * 2)).astype(int) for box in boxes]
    drawing.draw_labels(image, boxes, pixel_boxes)

    coverage = np.zeros((300, 400))
    for patch, x, y in pasted:
        coverage[y : y + patch.height, x : x + patch.width] += 1
    assert coverage.max() == 1 and 0.05 < coverage.mean() < 0.15
    assert drawing.render_label("a rare class", get_color(1)) in [patch for patch, *_ in pasted]


def test_a_label_has_its_name_followed_by_its_score():
    label = drawing.render_label("cat 0.75", "white").convert("L")
    expected = np.hstack([drawing.render_text_mask(text) for text in ("cat", " 0.75")])
    np.testing.assert_array_equal(255 - np.asarray(label)[:, 2:-2], expected)
    assert expected.max() > 200


def test_accents_are_stripped_without_a_system_font(monkeypatch):
    monkeypatch.setattr(drawing, "load_system_font", lambda: None)
    render_uncached = drawing.render_text_mask.__wrapped__
    assert render_uncached("âgé") == render_uncached("age")


def test_tiles_of_any_aspect_ratio_fill_the_grid():
    rng = random.Random(0)
    sizes = [(rng.randint(100, 300), rng.randint(100, 200)) for _ in range(12)]
    grid = drawing.draw_grid([Tile(Image.new("RGB", size), []) for size in sizes], per_row=4)
    assert (np.asarray(grid) > 0).mean() < 0.05
