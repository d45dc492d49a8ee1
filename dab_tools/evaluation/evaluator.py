"""The evaluation loop, which runs a box or mask model over a split."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dab_detr import DABDETR, DETECT_THRESHOLD, MAX_DETECTIONS, Config, InputError, normalise, xyxy
from dab_tools.data import read_dataset
from dab_tools.data.images import report_unreadable
from dab_tools.data.prefetch import prefetch
from dab_tools.data.records import Record, Split
from dab_tools.data.transforms import TransformParams, get_eval_transform, load_images
from dab_tools.evaluation.coco_metrics import DetectionMetrics, compute_metrics
from dab_tools.evaluation.matching import Detections, ImageDetections
from dab_tools.utils.console import format_examples, track_progress
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.distributed import RANK, WORLD_SIZE, all_gather


def score_model(
    model: DABDETR,
    data: Split | str | Path,
    split: str = "val",
    threshold: float = DETECT_THRESHOLD,
) -> DetectionMetrics:
    """Evaluate `model` in fp32 on a Split, or on the `split` of a dataset directory."""
    if not isinstance(data, Split):
        _, data = read_dataset(data, split, both=False, white=model.config.white)

    device_config = DeviceConfig(device=str(next(model.parameters()).device))
    was_training = model.training
    try:
        return evaluate(model, data, device_config, threshold)
    finally:
        model.train(was_training)


def evaluate(
    model: DABDETR, data: Split, device_config: DeviceConfig, threshold: float
) -> DetectionMetrics:
    """Evaluate `model` by COCO's protocol: whole images, no score threshold for AP, and no NMS."""
    check_annotated(data)
    data, detections, ms_per_image = detect_split(model, data, device_config)
    return compute_metrics(data, detections, model.config.classes, threshold, ms_per_image)


def check_annotated(data: Split) -> None:
    if not data.is_annotated:
        raise InputError("The split has no annotations, so its metrics cannot be computed.")


# ---- The loop ----


class InferenceResult[Result](NamedTuple):
    data: Split  # without the unreadable images
    results: list[Result]  # one for each record
    ms_per_image: float


class Timer:
    """Measures a `with` block. On a GPU it records CUDA events, and so does not synchronize."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def __enter__(self) -> None:
        self.start = self.record_time()

    def __exit__(self, *_: object) -> None:
        self.end = self.record_time()

    def record_time(self) -> Any:
        if self.stream is None:
            return time.perf_counter()
        return self.stream.record_event(torch.cuda.Event(enable_timing=True))

    def get_milliseconds(self) -> float:
        if self.stream is None:
            return 1000 * (self.end - self.start)
        self.end.synchronize()
        return self.start.elapsed_time(self.end)


@torch.no_grad()
def run_inference[Prediction, Result](
    model: DABDETR,
    data: Split,
    device_config: DeviceConfig,
    batch_size: int,
    predict: Callable[[Tensor], Prediction],
    unbatch: Callable[[list[Record], Prediction], Iterable[Result]],
) -> InferenceResult[Result]:
    """Run `predict` on batches of normalized images. Under torchrun, each rank takes a shard.

    `unbatch` turns a prediction into one result for each record. It is called after each batch
    but iterated after the last, so a generator can copy to the host without stalling the loop.
    """
    check_classes(model.config, data)
    device = torch.device(device_config.device)
    batches = group_by_shape(data.records[RANK::WORLD_SIZE], model.config, batch_size)

    def load_batch(transforms: list[TransformParams]) -> tuple[list[Record], Tensor, list[str]]:
        transforms, images, errors = load_images(transforms)
        pixels = torch.cat(images) if images else torch.empty(0)
        records = [transform.record for transform in transforms]
        return records, pixels.pin_memory() if device.type == "cuda" else pixels, errors

    pending = []
    timers = []
    unreadable = []
    loader = prefetch(load_batch, batches, device_config)
    model.eval()
    with device_config.autocast():  # outside the loop, so that the weights are cast once
        for records, pixels, errors in track_progress(loader, len(batches), len(data)):
            unreadable += errors
            if not records:
                continue
            timer = Timer(device)
            with timer:
                pixels = pixels.to(device, memory_format=torch.channels_last, non_blocking=True)
                prediction = predict(normalise(pixels))
            pending.append(zip([record.path for record in records], unbatch(records, prediction)))
            timers += [(timer, len(records))] * len(records)

    result_by_path = dict(chain(*all_gather(list(chain(*pending)))))
    report_unreadable(list(chain(*all_gather(unreadable))), len(data), "this evaluation")
    records = [record for record in data.records if record.path in result_by_path]
    # The median excludes the warm-up of each new shape.
    milliseconds = [timer.get_milliseconds() / image_count for timer, image_count in timers]
    return InferenceResult(
        replace(data, records=records),
        [result_by_path[record.path] for record in records],
        median(milliseconds or [0]),
    )


def check_classes(config: Config, data: Split) -> None:
    if not data.records:
        raise InputError("The split has no images to evaluate.")
    if not config.classes:
        raise InputError("Classes are matched by name, but the model's config.classes is empty.")
    if not set(data.classes) & set(config.classes):
        raise InputError(
            f"Classes are matched by name, but the model ({format_examples(config.classes)}) "
            f"has none of {format_examples(data.classes)}."
        )


def group_by_shape(
    records: list[Record], config: Config, batch_size: int
) -> list[list[TransformParams]]:
    """Batch only images of one input shape, because padding would change their detections."""
    by_shape = defaultdict(list)
    for record in records:
        transform = get_eval_transform(record, config)
        by_shape[transform.shape].append(transform)
    return [list(batch) for group in by_shape.values() for batch in batched(group, batch_size)]


# ---- Boxes ----


class BatchDetections(NamedTuple):
    """A batch's detections on the model's device, sorted by descending score."""

    boxes_xyxy: Tensor  # (B, K, 4), in 0..1
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)


def detect_split(
    model: DABDETR, data: Split, device_config: DeviceConfig
) -> InferenceResult[ImageDetections]:
    def predict(images: Tensor) -> list[BatchDetections]:
        output = model(images)
        return select_detections(output.logits[-1], output.boxes[-1])

    batch_size = device_config.inference_batch_size
    return run_inference(model, data, device_config, batch_size, predict, unbatch_detections)


def select_detections(logits: Tensor, boxes: Tensor) -> list[BatchDetections]:
    """Batched `postprocess` and `filter_detections` of logits (B, Q, C) and boxes (B, Q, 4)."""
    _, query_count, class_count = logits.shape
    probabilities = logits.sigmoid()
    boxes_xyxy = xyxy(boxes)

    count = min(max(MAX_DETECTIONS, query_count), query_count * class_count)
    scores, indices = probabilities.flatten(1).topk(count)
    queries, labels = indices // class_count, indices % class_count
    top_k = BatchDetections(boxes_xyxy.take_along_dim(queries[..., None], dim=1), scores, labels)

    scores, labels = probabilities.max(dim=-1)
    scores, queries = scores.sort(descending=True, stable=True)
    clipped_xyxy = boxes_xyxy.take_along_dim(queries[..., None], dim=1).clamp(0, 1)
    return [top_k, BatchDetections(clipped_xyxy, scores, labels.gather(1, queries))]


def unbatch_detections(
    records: list[Record], selections: list[BatchDetections]
) -> Iterator[ImageDetections]:
    """Copy the result of `select_detections` to the host, and scale its boxes to pixels."""
    scales = torch.tensor([record.size * 2 for record in records])[:, None]  # (B, 1, 4)
    arrays = [
        ((boxes.cpu().float() * scales).numpy(), scores.cpu().float().numpy(), labels.cpu().numpy())
        for boxes, scores, labels in selections
    ]
    for index in range(len(records)):
        image = []
        for boxes_xyxy, scores, labels in arrays:
            is_kept = scores[index] > 0  # drops NaN, and boxes that a variant's NMS suppressed
            kept = (values[index][is_kept] for values in (boxes_xyxy, scores, labels))
            image.append(Detections(*kept))
        yield ImageDetections(*image)
