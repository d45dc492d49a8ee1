"""--window: the scale, position and size of training crops."""

import random

import numpy as np
import pytest

from dab_detr import Config
from dab_tools.data.transforms import transform_boxes
from dab_tools.data.windows import sample_window
from tests.helpers import make_record

SMALL_BOXES = [[x, 100, x + 20, 120] for x in range(0, 400, 20)]


def sample_windows(record, size, window):
    rng = random.Random(0)
    return [sample_window(record, Config(size=size), window, 0.8, rng) for _ in range(300)]


@pytest.mark.parametrize("boxes", [[], SMALL_BOXES, [[100, 100, 1700, 900]]])
def test_windows_keep_the_evaluation_scale(boxes):
    windows = sample_windows(make_record(boxes, size=(2000, 1000)), size=600, window=256)
    scales = [window.shape[1] / window.crop_xywh[2] for window in windows]
    # The image is evaluated at half its resolution.
    assert (min(scales), max(scales)) == pytest.approx((0.5 * 0.8, 0.5 / 0.8), abs=0.02)


def test_windows_sample_a_rare_class_as_often_as_a_frequent_one():
    record = make_record([*SMALL_BOXES, [1900, 900, 1920, 920]], [0] * 20 + [1], size=(2000, 1000))
    windows = sample_windows(record, size=600, window=256)
    assert 0.35 < np.mean([1 in transform_boxes(window)[1] for window in windows]) < 0.55


def test_small_boxes_and_crowds_do_not_grow_the_window():
    boxes = [*SMALL_BOXES, [0, 0, 2000, 1000]]
    record = make_record(boxes, crowds=[False] * 20 + [True], size=(2000, 1000))
    assert {window.shape for window in sample_windows(record, size=600, window=256)} == {(256, 256)}


@pytest.mark.parametrize("large_box", [[80, 120, 1520, 1080], [500, 400, 960, 860]])
def test_a_large_class_beside_a_small_one_is_a_target_and_is_seen_whole(large_box):
    record = make_record([large_box, [776, 830, 824, 850]], [0, 1], size=(1600, 1200))
    windows = sample_windows(record, size=992, window=384)
    assert np.mean([0 in transform_boxes(window)[1] for window in windows]) > 0.8

    x0, y0, x1, y1 = large_box
    crops = [window.crop_xywh for window in windows]
    is_whole = [x <= x0 and y <= y0 and x + w >= x1 and y + h >= y1 for x, y, w, h in crops]
    assert np.mean(is_whole) > 0.25
    assert len({window.shape for window in windows}) <= 10
