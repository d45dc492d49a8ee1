"""Applying a crop, a resize and a flip, and then a user's transform, to an image and its target."""

__lazy_modules__ = ["torchvision", "torchvision.ops", "torchvision.transforms.v2"]

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_convert, clip_boxes_to_image
from torchvision.transforms.v2 import functional as TF

from dab_detr import Config, InputError, TensorDict, input_shape, resize, xyxy
from dab_tools.data.images import open_image
from dab_tools.data.masks import decode_mask
from dab_tools.data.records import Record

Transform = Callable[[Any, Any], tuple[Any, Any]]  # as in transforms.v2: (image, target) in and out


class TransformParams(NamedTuple):
    """These are sampled before the image is decoded, so that batches can be grouped by shape."""

    record: Record
    crop_xywh: tuple[int, int, int, int]  # in the record's pixels
    shape: tuple[int, int]  # (height, width) after resizing
    flip: bool
    min_visibility: float = 0  # the fraction of a box that must be in the crop for it to be kept


class Sample(NamedTuple):
    pixels: Tensor  # (1, 3, height, width) in uint8
    target: TensorDict  # "boxes" and "labels"; "masks" and "ignored" if the record has masks


def get_eval_transform(record: Record, config: Config) -> TransformParams:
    return TransformParams(record, (0, 0, *record.size), input_shape(record.size, config), False)


def transform_image(params: TransformParams) -> Tensor:
    """Decode and transform the image: (1, 3, height, width) in uint8."""
    record = params.record
    x, y, w, h = params.crop_xywh
    output_height, _ = params.shape
    image = open_image(record.path, record.size, output_height / h, record.white)
    scale = image.width / record.size[0]  # a large JPEG is decoded at a reduced size
    image = image.crop((x * scale, y * scale, (x + w) * scale, (y + h) * scale))
    if params.flip:
        image = ImageOps.mirror(image)
    return resize(image, params.shape)


def transform_boxes(params: TransformParams) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 4) target boxes, relative to the crop, and their (N,) labels."""
    boxes, is_target = crop_boxes(params)
    return boxes[is_target], params.record.labels[is_target]


def crop_boxes(params: TransformParams) -> tuple[np.ndarray, np.ndarray]:
    """Return every box of the record, relative to the crop, and whether each is a target."""
    record = params.record
    x, y, w, h = params.crop_xywh
    shifted_xyxy = record.boxes_xyxy - (x, y, x, y)
    top_left, bottom_right = np.hsplit((shifted_xyxy / (w, h, w, h)).clip(0, 1), 2)
    centers = (top_left + bottom_right) / 2
    sizes = bottom_right - top_left
    if params.flip:
        centers = (1, 0) + centers * (-1, 1)  # x becomes 1 - x

    full_areas = (shifted_xyxy[:, 2:] - shifted_xyxy[:, :2]).prod(axis=1) / (w * h)
    is_visible = sizes.prod(axis=1) > params.min_visibility * full_areas
    return np.hstack([centers, sizes]), is_visible & ~record.is_crowd


def transform_masks(params: TransformParams) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets' (N, height, width) masks, and the (height, width) union of the others."""
    x, y, w, h = params.crop_xywh
    height, width = params.shape
    # Nearest-neighbor sampling at each output pixel's center.
    rows = y + ((np.arange(height) + 0.5) * h / height).astype(int)
    columns = x + ((np.arange(width) + 0.5) * w / width).astype(int)
    if params.flip:
        columns = columns[::-1]

    masks = [decode_mask(rle)[rows][:, columns] for rle in params.record.masks or ()]
    stacked = np.array(masks, dtype=bool).reshape(-1, height, width)
    _, is_target = crop_boxes(params)
    return stacked[is_target], stacked[~is_target].any(axis=0)


class LoadedImages(NamedTuple):
    params: list[TransformParams]  # of the images that could be decoded
    pixels: list[Tensor]
    unreadable: list[str]  # the error messages of the others


def load_images(batch_params: list[TransformParams]) -> LoadedImages:
    loaded = LoadedImages([], [], [])
    for params in batch_params:
        try:
            loaded.pixels.append(transform_image(params))
            loaded.params.append(params)
        except InputError as error:
            loaded.unreadable.append(str(error))
    return loaded


def make_target(params: TransformParams) -> TensorDict:
    boxes, labels = transform_boxes(params)
    arrays = {"boxes": boxes.astype(np.float32), "labels": labels}
    if params.record.masks is not None:
        arrays["masks"], arrays["ignored"] = transform_masks(params)
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


# ---- A transforms.v2 transform ----

RANDOM_FUNCTIONS = {torch.rand, torch.randn, torch.randint, torch.randperm, torch.multinomial}
RANDOM_FUNCTIONS |= {torch.rand_like, torch.randn_like, Tensor.uniform_, Tensor.normal_}


class ThreadLocalRandom(torch.overrides.TorchFunctionMode):
    """Give this thread's random calls their own generator. PyTorch's is shared by all threads."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in RANDOM_FUNCTIONS and not kwargs.get("generator"):
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


def apply_transform(transform: Transform, sample: Sample) -> Sample:
    """Pass a sample through `transform` as tv_tensors, and drop the boxes that become empty."""
    height, width = sample.pixels.shape[2:]
    boxes_xyxy = xyxy(sample.target["boxes"]) * torch.tensor([width, height, width, height])
    mask_keys = sample.target.keys() & {"masks", "ignored"}
    target = {key: tv_tensors.Mask(sample.target[key]) for key in mask_keys}
    target["boxes"] = tv_tensors.BoundingBoxes(
        boxes_xyxy, format="XYXY", canvas_size=(height, width)
    )
    target["labels"] = sample.target["labels"]

    image, target = transform(tv_tensors.Image(sample.pixels[0]), target)

    pixels = TF.to_image(image).as_subclass(Tensor)
    if pixels.is_floating_point():
        if pixels.min() < 0 or pixels.max() > 1:
            raise InputError("`transform` must return uint8, or floats in 0..1; do not normalize.")
        pixels = TF.to_dtype(pixels, torch.uint8, scale=True)

    height, width = pixels.shape[1:]
    boxes_xyxy = TF.convert_bounding_box_format(target["boxes"], new_format="XYXY").data
    boxes_xyxy = clip_boxes_to_image(boxes_xyxy, (height, width))
    boxes = box_convert(boxes_xyxy, "xyxy", "cxcywh") / torch.tensor([width, height, width, height])
    keep = (boxes[:, 2:] > 0).all(dim=1)
    result = {"boxes": boxes[keep], "labels": target["labels"][keep]}
    if mask_keys:
        result |= {"masks": target["masks"].data[keep], "ignored": target["ignored"].data}
    return Sample(pixels.expand(1, 3, height, width), result)
