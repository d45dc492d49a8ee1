"""The demo's dataset: overlapping shapes in random colors, saved as COCO JSON."""

import json
import math
import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

CLASSES = ["ellipse", "rectangle", "triangle"]
SIDE = 128
BACKGROUND_LEVELS = range(80)  # of each channel
SHAPE_LEVELS = range(80, 256)
SHAPE_SIDES = range(16, 65)
MAX_SHAPE_COUNT = 4
ELLIPSE_VERTEX_COUNT = 32


class Shape(NamedTuple):
    label: int
    box_xywh: list[int]
    polygon: list[float]  # x, y, x, y, ... including the occluded parts


def make_ellipse_polygon(x: int, y: int, w: int, h: int) -> list[float]:
    points = []
    for vertex in range(ELLIPSE_VERTEX_COUNT):
        angle = 2 * math.pi * vertex / ELLIPSE_VERTEX_COUNT
        points += [x + w * (1 + math.cos(angle)) / 2, y + h * (1 + math.sin(angle)) / 2]
    return [round(number, 2) for number in points]


def draw_scene(rng: random.Random) -> tuple[Image.Image, list[Shape]]:
    """Draw one to four shapes."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.choices(BACKGROUND_LEVELS, k=3)))
    draw = ImageDraw.Draw(image)
    count = rng.randint(1, MAX_SHAPE_COUNT)
    sizes = [rng.choices(SHAPE_SIDES, k=2) for _ in range(count)]

    objects = []
    for w, h in sorted(
        sizes, key=math.prod, reverse=True
    ):  # largest first, so none is fully occluded
        left = rng.randint(0, SIDE - w)
        top = rng.randint(0, SIDE - h)
        right = left + w - 1
        bottom = top + h - 1
        label = rng.randrange(len(CLASSES))
        color = tuple(rng.choices(SHAPE_LEVELS, k=3))
        if CLASSES[label] == "ellipse":
            draw.ellipse([left, top, right, bottom], color)
            polygon = make_ellipse_polygon(left, top, w, h)
        elif CLASSES[label] == "rectangle":
            draw.rectangle([left, top, right, bottom], color)
            polygon = [left, top, left + w, top, left + w, top + h, left, top + h]
        else:
            apex = rng.randint(left, right)
            draw.polygon([left, bottom, right, bottom, apex, top], color)
            polygon = [left, top + h, left + w, top + h, apex + 0.5, top]
        objects.append(Shape(label, [left, top, w, h], polygon))
    return image, objects


def draw_shapes(directory: Path, train: int = 1000, val: int = 200) -> None:
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    for split, count in (("train", train), ("val", val)):
        (directory / split).mkdir(parents=True, exist_ok=True)
        rng = random.Random(split)
        images = []
        annotations: list[dict[str, object]] = []
        for index in range(count):
            image, objects = draw_scene(rng)
            image.save(directory / split / f"{index}.png")
            images.append({"id": index, "file_name": f"{index}.png", "width": SIDE, "height": SIDE})
            for label, (x, y, w, h), polygon in objects:
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": index,
                        "category_id": label,
                        "bbox": [x, y, w, h],
                        "segmentation": [polygon],
                        "area": w * h,
                        "iscrowd": 0,
                    }
                )
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / f"{split}.json").write_text(json.dumps(content))
