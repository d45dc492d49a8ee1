"""An evaluation's report: its log record, and the summary that ends a run or --eval."""

__lazy_modules__ = ["torch.utils.flop_counter"]

from collections.abc import Callable
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from dab_detr import DABDETR, input_shape
from dab_tools.data.records import JsonObject, Split
from dab_tools.evaluation.average_precision import COCO_MAX_DETECTIONS, format_summary
from dab_tools.evaluation.coco_metrics import LOGGED_METRICS, DetectionMetrics, compute_metrics
from dab_tools.evaluation.evaluator import InferenceResult
from dab_tools.evaluation.matching import MIN_IOU, ImageDetections
from dab_tools.evaluation.outputs import draw_comparison, write_plots, write_results
from dab_tools.utils.console import log_message
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.distributed import RANK
from dab_tools.visualization.drawing import save_image


class EvaluationContext(NamedTuple):
    """The inputs of `Hooks.score`."""

    data: Split
    device_config: DeviceConfig
    threshold: float  # the minimum score of a detection that is drawn or counted
    output_directory: Path | None = None  # None writes no files
    final: bool = False  # True in the last epoch and for --eval


class EvaluationReport(NamedTuple):
    metrics: JsonObject  # merged into the record in log.jsonl
    log_summary: Callable[[], None]  # called after a final evaluation


def report_detections(
    model: DABDETR, inference: InferenceResult[ImageDetections], context: EvaluationContext
) -> EvaluationReport:
    """Compute the box metrics and write the output files."""
    data, detections, ms_per_image = inference
    classes = model.config.classes
    output_directory = context.output_directory if RANK == 0 else None
    if output_directory and context.final:
        write_results(output_directory / "results.json", data, detections, classes)
    if not data.is_annotated:
        message = "The split has no annotations, so no metrics were computed. See results.json."
        return EvaluationReport({"ms_per_image": ms_per_image}, lambda: log_message(message))

    metrics = compute_metrics(data, detections, classes, context.threshold, ms_per_image)
    if output_directory:
        comparison = draw_comparison(data, detections, metrics.matches, classes)
        save_image(comparison, output_directory / "detections.jpg")
    if output_directory and context.final:
        write_plots(output_directory, data, metrics, context.threshold)

    record = {name: getattr(metrics, name) for name in LOGGED_METRICS}
    return EvaluationReport(record, lambda: log_metrics(metrics, context.threshold))


def log_metrics(metrics: DetectionMetrics, threshold: float) -> None:
    for line in format_summary(metrics.curves):
        log_message(line)
    limit = metrics.curves.max_detections[-1]
    if limit != COCO_MAX_DETECTIONS:
        log_message(
            f"An image has more than {COCO_MAX_DETECTIONS} boxes of one class, so maxDets is "
            f"{limit} instead of COCO's {COCO_MAX_DETECTIONS}."
        )

    log_message(f"{'class':>24} {'boxes':>9} {'precision':>9} {'recall':>9} {'AP50':>9} {'AP':>9}")
    columns = (metrics.class_precision, metrics.class_recall, metrics.class_ap50, metrics.class_ap)
    for name, box_count in metrics.class_boxes.items():
        cells = ["-" if column[name] is None else f"{column[name]:.1f}" for column in columns]
        log_message(f"{name:>24} {box_count:9,} " + " ".join(f"{cell:>9}" for cell in cells))

    true_positives, duplicates, wrong_class, background, false_negatives = metrics.outcomes.values()
    log_message(
        f"TP {true_positives:,}, FP {duplicates + wrong_class + background:,} "
        f"({duplicates:,} duplicate, {wrong_class:,} wrong class), FN {false_negatives:,} "
        f"at score >= {threshold} and IoU >= {MIN_IOU}"
    )
    if metrics.best_f1:
        log_message(f"Best F1 {metrics.best_f1:.1f} at --threshold {metrics.best_threshold:.2f}")
    else:
        log_message("F1 is 0 at every --threshold.")


def add_model_cost(
    report: EvaluationReport,
    model: DABDETR,
    predict: Callable[[Tensor], object],
    context: EvaluationContext,
) -> EvaluationReport:
    """Extend a final `report` with the model's size, the FLOPs of `predict` and peak memory."""
    if not context.final:
        return report

    device_config = context.device_config
    height, width = mode(input_shape(record.size, model.config) for record in context.data.records)
    images = torch.zeros(1, 3, height, width, device=device_config.device)
    peak_bytes = torch.cuda.max_memory_allocated(images.device) if images.is_cuda else None
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Under no_grad, FlopCounterMode raises if a module's input is a view of a trainable parameter.
    model.requires_grad_(False)
    try:
        with device_config.autocast():
            flops = count_flops(predict, images)
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)

    cost: JsonObject = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trainable_parameters": sum(parameter.numel() for parameter in trainable),
        "gflops": flops / 1e9,
        "input_height": height,
        "input_width": width,
        "precision": device_config.precision,
        "peak_gpu_memory_gb": peak_bytes and peak_bytes / 1e9,
    }

    def log_summary() -> None:
        report.log_summary()
        log_message(
            f"{cost['parameters']:,} parameters ({cost['trainable_parameters']:,} trainable), "
            f"{cost['gflops']:.2f} GFLOPs at {width}x{height} (multiply-add = 2 FLOPs)"
        )
        memory = f", peak GPU memory {cost['peak_gpu_memory_gb']:.2f} GB" if peak_bytes else ""
        log_message(
            f"{report.metrics['ms_per_image']:.1f} ms per image on {device_config.device} "
            f"in {device_config.precision}{memory}"
        )

    return EvaluationReport(report.metrics | {"model_cost": cost}, log_summary)


@torch.no_grad()
def count_flops(predict: Callable[[Tensor], object], images: Tensor) -> int:
    """Count the FLOPs of convolutions, matrix products and attention in `predict(images)`."""
    # Older versions of PyTorch have no formula for the CPU's attention kernel, and count it as 0.
    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    formulas = {cpu_attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        predict(images)
    return counter.get_total_flops()
