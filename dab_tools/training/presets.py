"""Presets: the settings that differ from the paper's. docs/your-data.md gives the reasons."""

import math
from collections import Counter, defaultdict
from dataclasses import fields

import numpy as np

from dab_detr import DABDETR, MAX_SIDE_RATIO, RESNETS, Config, input_shape
from dab_tools.data.records import Record, Split
from dab_tools.training.options import NON_FLAG_FIELDS, Options, SettingValues
from dab_tools.training.variants import BUILT_IN_CLASSES

PAPER_MIN_IMAGES = 10_000  # with fewer training images, the default preset is quick

# The paper's decoder and learned anchors, scaled down for experiments on a CPU.
SMALL: SettingValues = {
    "backbone": "resnet18",
    "stages": 3,
    "size": 384,
    "width": 128,
    "heads": 4,
    "feedforward": 512,
    "encoder_layers": 1,
    "decoder_layers": 4,
    "anchors": 100,
    "anchored": True,
    "iou_aware": True,
    "batch_size": 4,
    "lr": 1e-3,
    "backbone_share": 0.3,
    "cosine": True,
    "muon": True,
    "smallest": 0.8,
    "grouping": "shape",
}

# Tuned for a few hundred images. `make_quick_preset` adds the values that depend on the dataset.
QUICK: SettingValues = SMALL | {
    "proposals": True,
    "one_to_many": True,
    "fine": True,
    "decoder_layers": 3,
    "anchors": 50,
    "window": 384,
    "mirror_for": 0.5,  # the epochs without flips teach classes that differ as left and right
}
# For a variant, backbone or checkpoint without the fine feature map, which windows require.
COARSE: SettingValues = {"fine": False, "sides": True, "window": 0}
# DETR's layers are frozen, so every trainable parameter of this backbone is newly initialized.
DETR_BACKBONE: SettingValues = {"size": 256, "heads": 8, "crops": 0.0, "backbone_share": 1.0}

DEMO: SettingValues = SMALL | {
    "imagenet": False,
    "size": 128,
    "anchors": 30,
    "epochs": 10,
    "batch_size": 8,
    "backbone_share": 0.5,
    "crops": 0.0,
    "smallest": 1.0,
}

SMALL_SAMPLES = 800  # training samples per run, divided by sqrt(image count), at one box per image
SMALL_MIN_EPOCHS = 12
QUICK_SAMPLES = 200  # likewise, at any number of boxes
QUICK_MIN_EPOCHS = 4
ANCHORS_PER_BOX = 1.5
MIN_BOX_SIDE = 24  # pixels: three cells of the fine feature map
LARGE_BOX_SIDE = 96  # pixels: COCO's threshold for a large object
SIZES = range(256, 1024 + 1, 32)
# Outliers, such as a stray label or one crowded image, must not decide a setting.
MIN_CLASS_IMAGES = 5
MAX_BOX_COUNT_QUANTILE = 0.99


def apply_preset(
    values: SettingValues, is_demo: bool, train_set: Split, model_class: type[DABDETR]
) -> tuple[SettingValues, list[str]]:
    """Return `values` completed by the preset, and messages that explain the automatic choices.

    Precedence: `values`, then `model_class.preset`, then the named preset.
    """
    values = model_class.preset | values
    if is_demo and "preset" not in values:
        return DEMO | values | {"preset": "small"}, []

    name = values.get("preset") or ("quick" if len(train_set) < PAPER_MIN_IMAGES else "paper")
    reason = f"{len(train_set):,} images; the default is quick below {PAPER_MIN_IMAGES:,}"
    if name == "quick" and needs_learned_anchors(values, model_class):
        name = "small"
        reason = "this model uses learned anchors, which quick replaces with proposals"

    preset: SettingValues = {}
    messages: list[str] = []
    if name == "small":
        preset = SMALL | {"epochs": compute_small_epochs(train_set)}
    elif name == "quick":
        preset, messages = make_quick_preset(values, train_set, model_class)
    if preset:
        width_ratio = min(preset["width"] / max(values.get("width", 1), 1), 1)
        preset["lr"] *= width_ratio**2  # a wider model needs a lower learning rate
    if values.get("backbone") == "detr":  # from a flag or from --weights
        preset["backbone_share"] = DETR_BACKBONE["backbone_share"]
        if name == "quick":
            preset |= DETR_BACKBONE
    if values.get("mirror"):
        preset["mirror_for"] = 1.0
    return preset | values | {"preset": name}, [f"preset={name}: {reason}.", *messages]


def needs_learned_anchors(values: SettingValues, model_class: type[DABDETR]) -> bool:
    """A variant may not support proposals, so it gets them only if it or its user opts in."""
    if values.get("proposals"):
        return False
    if model_class is not DABDETR and model_class.default_preset != "quick":
        return True
    return any(values.get(name) for name in ("weights", "points", "patterns", "fixed_xy"))


def count_boxes_per_image(train_set: Split) -> np.ndarray:
    """Return each image's box count, with the counts of the most crowded images clipped."""
    counts = np.array([len(record.labels) for record in train_set.records])
    return counts.clip(max=np.quantile(counts, MAX_BOX_COUNT_QUANTILE, method="lower"))


def compute_small_epochs(train_set: Split) -> int:
    """More images, and more boxes per image, need more steps but fewer epochs."""
    mean_box_count = max(float(count_boxes_per_image(train_set).mean()), 1)
    epochs = SMALL_SAMPLES / len(train_set) ** 0.5 / mean_box_count**0.2
    return max(round(epochs), SMALL_MIN_EPOCHS)


def make_quick_preset(
    values: SettingValues, train_set: Split, model_class: type[DABDETR]
) -> tuple[SettingValues, list[str]]:
    samples_per_image = max(QUICK_SAMPLES / math.sqrt(len(train_set)), QUICK_MIN_EPOCHS)
    anchors = math.ceil(ANCHORS_PER_BOX * count_boxes_per_image(train_set).max())
    preset = QUICK | {"anchors": max(anchors, QUICK["anchors"]), "epochs": round(samples_per_image)}

    merged = preset | values
    supports_fine = (
        (model_class is DABDETR or model_class.supports_extensions)
        and merged["proposals"]
        and merged["backbone"] in RESNETS
        and merged["stages"] > 1
    )
    if not values.get("fine", supports_fine):
        return preset | COARSE, []

    messages = []
    class_name, relative_side = find_smallest_class(train_set)
    smallest_box = f'the 25th-percentile box of class "{class_name}"'
    size = values.get("size") or choose_size(train_set, relative_side)
    if "size" not in values:
        messages.append(
            f"size={size} (auto): {smallest_box} is {size * relative_side:.0f} px; target >= "
            f"{MIN_BOX_SIDE} px, limited by the image resolution and to [{SIZES[0]}, {SIZES[-1]}]."
        )

    # With ImageNet features alone, large objects are localized poorly.
    has_only_large_boxes = relative_side * SIZES[0] >= LARGE_BOX_SIDE
    if has_only_large_boxes and "context" not in values and values.get("imagenet", True):
        preset["context"] = True
        messages.append(
            f"context=True (auto): {smallest_box} spans {relative_side:.0%} of the image."
        )

    # An epoch covers about as many pixels as the images have, if that leaves QUICK_MIN_EPOCHS.
    config = Config(size=size)
    areas = [math.prod(input_shape(record.size, config)) for record in train_set.records]
    windows_per_image = np.median(areas) / merged["window"] ** 2 if merged["window"] else 1
    repeats = max(min(round(windows_per_image), round(samples_per_image / QUICK_MIN_EPOCHS)), 1)
    preset |= {"size": size, "repeats": repeats, "epochs": round(samples_per_image / repeats)}
    return preset, messages


def get_native_size(record: Record) -> float:
    """Return the Config.size at which this image is not resized."""
    return max(min(record.size), max(record.size) / MAX_SIDE_RATIO)


def find_smallest_class(train_set: Split) -> tuple[str, float]:
    """Return its name and its 25th-percentile sqrt(box area), as a fraction of Config.size.

    Classes in fewer than MIN_CLASS_IMAGES images are ignored, unless no class is more frequent.
    """
    sides_by_label = defaultdict(list)
    image_counts: Counter[int] = Counter()
    for record in train_set.records:
        labels = record.labels[~record.is_crowd].tolist()
        image_counts.update(set(labels))
        boxes_xyxy = record.boxes_xyxy[~record.is_crowd]
        areas = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(axis=1)
        for label, area in zip(labels, areas.tolist()):
            sides_by_label[label].append(math.sqrt(area) / get_native_size(record))

    min_image_count = min(MIN_CLASS_IMAGES, max(image_counts.values()))
    quartiles = {
        label: float(np.quantile(sides, 0.25))
        for label, sides in sides_by_label.items()
        if image_counts[label] >= min_image_count
    }
    label = min(quartiles, key=quartiles.__getitem__)
    return train_set.classes[label], quartiles[label]


def choose_size(train_set: Split, relative_side: float) -> int:
    """Return the smallest size that scales `relative_side` to MIN_BOX_SIDE without upsampling."""
    native_size = float(np.median([get_native_size(record) for record in train_set.records]))
    min_size = min(MIN_BOX_SIDE / relative_side, native_size)
    return min((size for size in SIZES if size >= min_size), default=SIZES[-1])


def format_paper_differences(model: DABDETR, settings: Options) -> list[str]:
    """Return the lines of a table of the settings that differ from the paper's."""
    # The dataclass defaults are the paper's values, except that a variant may redefine Config's.
    paper_values = {"model": DABDETR.__name__} | {
        field.name: field.default
        for group in (model.config, Config, settings)
        for field in fields(group)
    }
    values = vars(model.config) | vars(settings) | {"backbone": model.backbone_name}
    values["model"] = (DABDETR if type(model) in BUILT_IN_CLASSES else type(model)).__name__
    ignored = {*NON_FLAG_FIELDS, *(field.name for field in fields(Options))} - {"weights"}
    rows = [
        (name, format_value(values[name]), format_value(paper_value))
        for name, paper_value in paper_values.items()
        if name not in ignored and values[name] != paper_value
    ]
    if not rows:
        return ["This run uses the paper's R50 model and recipe."]

    rows.insert(0, ("setting", "value", "paper"))
    name_width, value_width, _ = (max(map(len, column)) for column in zip(*rows))
    lines = [
        f"  {name:{name_width}}  {value:{value_width}}  {paper}" for name, value, paper in rows
    ]
    return ["Differences from the paper's R50 model and recipe:", *lines]


def format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value) or "-"
