"""The base class, the inference function and the hooks of segmentation models."""

__lazy_modules__ = ["torchvision.ops"]

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import masks_to_boxes

from dab_detr import (
    DETECT_THRESHOLD,
    ImageInput,
    ResizedImage,
    TensorDict,
    as_picture,
    input_shape,
    normalise,
    resize,
)
from dab_tools.data.records import Record
from dab_tools.evaluation.average_precision import (
    IOU_50,
    compute_mean,
    compute_mean_percent,
    compute_precision_recall,
)
from dab_tools.evaluation.evaluator import (
    InferenceResult,
    check_annotated,
    run_inference,
    select_detections,
    unbatch_detections,
)
from dab_tools.evaluation.mask_metrics import (
    BACKGROUND_INDEX,
    PanopticQuality,
    compute_class_iou,
    count_intersections,
    make_mask_predictions,
    make_target_segment_map,
)
from dab_tools.evaluation.matching import ImageDetections, Predictions, map_labels
from dab_tools.evaluation.outputs import TILES_PER_ROW
from dab_tools.evaluation.report import add_model_cost, report_detections
from dab_tools.hooks import EvaluationContext, EvaluationReport, Hooks, WithHooks
from dab_tools.utils.console import log_message
from dab_tools.utils.distributed import RANK
from dab_tools.visualization.drawing import Tile, draw_grid, draw_masks, load_thumbnail, save_image

DRAWN_IMAGE_COUNT = 8  # in masks.jpg


class Segmenting(WithHooks):
    """The base class of a segmentation model."""

    def segment(self, image: Tensor, threshold: float) -> TensorDict:
        """Return K "labels", "scores" and disjoint "masks" (K, H, W) for an image (1, 3, H, W).

        For `ObjectHooks`, also return, regardless of `threshold`:
        - "all_labels", "all_scores" (descending) and mask "all_logits" at any stride, for mask AP;
        - the last layer's "query_logits" (1, Q, C) and "query_boxes" (1, Q, 4), for box AP.
        """
        raise NotImplementedError


def segment(
    model: Segmenting, image: ImageInput, threshold: float = DETECT_THRESHOLD
) -> TensorDict:
    """Like `detect` for one image, with "masks" at the model's input resolution."""
    rgb_image = as_picture(image, model.config.white)
    pixels = resize(rgb_image, input_shape(rgb_image.size, model.config))
    return segment_resized(model, pixels, (rgb_image.height, rgb_image.width), threshold)


@torch.no_grad()
def segment_resized(
    model: Segmenting, pixels: Tensor, size: tuple[int, int], threshold: float
) -> TensorDict:
    """Return the segments and their bounding boxes, in an image of `size` (height, width)."""
    device = next(model.parameters()).device
    segments = model.segment(normalise(pixels.to(device)), threshold)
    segments = {key: segments[key].cpu() for key in ("scores", "labels", "masks")}

    masks = segments["masks"]
    scale_xy = torch.tensor(size[::-1]) / torch.tensor(masks.shape[:0:-1])
    boxes_xyxy = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])  # include the last pixel
    return {"boxes": boxes_xyxy * scale_xy.repeat(2), **segments}


class SegmentedImage(NamedTuple):
    """What the metrics need from one image. The masks themselves are too large to keep."""

    labels: np.ndarray  # (K,), indices into `merge_classes`
    intersections: np.ndarray  # (N + 1, K + 1)
    tiles: list[Tile]  # for masks.jpg
    masks: list[Predictions]  # for mask AP; one element, or none from a semantic model
    boxes: list[ImageDetections]  # likewise, for box AP


def merge_classes(model: Segmenting, context: EvaluationContext) -> list[str]:
    """Return the dataset's class names, followed by those that only the model has."""
    return list(dict.fromkeys([*context.data.classes, *model.config.classes]))


def segment_split(model: Segmenting, context: EvaluationContext) -> InferenceResult[SegmentedImage]:
    """Run the evaluation loop with one image in each batch, and write masks.jpg."""
    check_annotated(context.data)
    label_map = map_labels(model.config.classes, merge_classes(model, context))
    drawn_paths = [record.path for record in context.data.records[:DRAWN_IMAGE_COUNT]]

    def summarize_image(records: list[Record], segments: TensorDict) -> list[SegmentedImage]:
        [record] = records
        segments = {key: values.cpu() for key, values in segments.items()}
        labels = label_map[segments["labels"].numpy()]
        image = SegmentedImage(labels, count_intersections(record, segments["masks"]), [], [], [])
        if record.path in drawn_paths:
            image.tiles.extend(draw_mask_tiles(record, segments["masks"], labels))
        if "all_logits" in segments:
            scores, labels = segments["all_scores"], label_map[segments["all_labels"].numpy()]
            mask_logits = segments["all_logits"]
            image.masks.append(make_mask_predictions(record, mask_logits, scores.numpy(), labels))
            selections = select_detections(segments["query_logits"], segments["query_boxes"])
            image.boxes.extend(unbatch_detections(records, selections))
        return [image]

    predict = partial(model.segment, threshold=context.threshold)
    inference = run_inference(
        model, context.data, context.device_config, 1, predict, summarize_image
    )
    tiles = [tile for image in inference.results for tile in image.tiles]
    if tiles and context.output_directory and RANK == 0:
        save_image(draw_grid(tiles, TILES_PER_ROW), context.output_directory / "masks.jpg")
    return inference


def draw_mask_tiles(record: Record, masks: Tensor, labels: np.ndarray) -> list[Tile]:
    image = load_thumbnail(record)
    segment_map = make_target_segment_map(record)
    target_masks = (segment_map == index for index in range(len(record.labels)))
    title = f"ground truth: {Path(record.path).name}"
    return [
        Tile(draw_masks(image, target_masks, record.labels), [], title),
        Tile(draw_masks(image, masks.numpy(), labels), [], "predicted"),
    ]


class MaskHooks(Hooks[Segmenting]):
    needs_masks = True
    output_files = ("masks.jpg",)

    def score(self, model: Segmenting, context: EvaluationContext) -> EvaluationReport:
        report = self.make_report(model, segment_split(model, context), context)
        predict = partial(model.segment, threshold=context.threshold)
        return add_model_cost(report, model, predict, context)

    def make_report(
        self,
        model: Segmenting,
        inference: InferenceResult[SegmentedImage],
        context: EvaluationContext,
    ) -> EvaluationReport:
        raise NotImplementedError

    def find(
        self, model: Segmenting, images: Sequence[ResizedImage], threshold: float, batch_size: int
    ) -> list[TensorDict]:
        return [segment_resized(model, pixels, size, threshold) for pixels, size in images]


class ObjectHooks(MaskHooks):
    """Hooks for instance segmentation: a box and a mask for each object."""

    metrics = ("mask_ap", "mask_ap50", "pq", "ap")

    def make_report(
        self,
        model: Segmenting,
        inference: InferenceResult[SegmentedImage],
        context: EvaluationContext,
    ) -> EvaluationReport:
        data, images, ms_per_image = inference
        boxes = InferenceResult(data, [image.boxes[0] for image in images], ms_per_image)
        box_report = report_detections(model, boxes, context)

        curves = compute_precision_recall(data, [image.masks[0] for image in images])
        mask_ap = compute_mean_percent(curves.precision[0]) or 0.0
        mask_ap50 = compute_mean_percent(curves.precision[0, IOU_50]) or 0.0

        quality = PanopticQuality(len(merge_classes(model, context)))
        for record, image in zip(data.records, images):
            quality.update(record, image.intersections, image.labels)
        pq = compute_mean(quality.compute_by_class()) or 0.0

        def log_summary() -> None:
            log_message("Boxes:")
            box_report.log_summary()
            log_message(
                f"Masks: AP {mask_ap:.2f}, AP50 {mask_ap50:.2f}, "
                f"PQ {pq:.2f} (things only, score >= {context.threshold})"
            )

        metrics = {"mask_ap": mask_ap, "mask_ap50": mask_ap50, "pq": pq}
        return EvaluationReport(box_report.metrics | metrics, log_summary)


class ClassHooks(MaskHooks):
    """Hooks for semantic segmentation: a class for each pixel, with background as one class."""

    metrics = ("miou",)

    def make_report(
        self,
        model: Segmenting,
        inference: InferenceResult[SegmentedImage],
        context: EvaluationContext,
    ) -> EvaluationReport:
        names = [*merge_classes(model, context), "(background)"]
        pixel_counts = np.zeros((len(names), len(names)))
        for record, image in zip(inference.data.records, inference.results):
            rows = np.append(record.labels, BACKGROUND_INDEX)
            columns = np.append(image.labels, BACKGROUND_INDEX)
            is_counted = np.append(~record.is_crowd, True)
            np.add.at(
                pixel_counts, np.ix_(rows, columns), image.intersections * is_counted[:, None]
            )

        ious = compute_class_iou(pixel_counts)
        miou = compute_mean(ious) or 0.0
        class_iou = {name: iou for name, iou in zip(names, ious.tolist()) if not np.isnan(iou)}

        def log_summary() -> None:
            for name, iou in class_iou.items():
                log_message(f"{name:>24}  IoU {iou:.1f}")
            log_message(f"Mean IoU {miou:.2f}")

        metrics = {"miou": miou, "class_iou": class_iou, "ms_per_image": inference.ms_per_image}
        return EvaluationReport(metrics, log_summary)
