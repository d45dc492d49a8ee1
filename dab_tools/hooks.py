"""Hooks for a variant that needs the trainer's data or progress, or has metrics of its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from dab_detr import DABDETR, ResizedImage, TensorDict, detect_resized
from dab_tools.data.records import Split
from dab_tools.evaluation.evaluator import detect_split
from dab_tools.evaluation.report import (
    EvaluationContext,
    EvaluationReport,
    add_model_cost,
    report_detections,
)


class Hooks[Model: DABDETR]:
    """The default hooks, which suit any box detector."""

    needs_masks = False  # if True, the dataset must have masks, and each target has "masks"
    metrics: tuple[str, ...] = ("ap", "ap50")  # printed for each epoch; the first selects best.pt
    output_files: tuple[str, ...] = ()  # extra file names written into the output directory

    def before_training(self, model: Model, data: Split) -> None:
        """Called on a new model with the training split, before --weights are loaded."""

    def before_step(self, model: Model, progress: float) -> None:
        """Called before each training step. `progress` is the completed fraction of the run."""

    def after_training(self, model: Model, data: Split, output_directory: Path) -> None:
        """Called on rank 0 with the training split, after the last epoch."""

    def score(self, model: Model, context: EvaluationContext) -> EvaluationReport:
        """Evaluate the model. Called on every rank, after each epoch and for --eval."""
        inference = detect_split(model, context.data, context.device_config)
        return add_model_cost(report_detections(model, inference, context), model, model, context)

    def find(
        self, model: Model, images: Sequence[ResizedImage], threshold: float, batch_size: int
    ) -> list[TensorDict]:
        """Return each image's detections for --predict."""
        return detect_resized(model, images, threshold, batch_size)


class WithHooks(DABDETR):
    """The base class of a variant that sets `hooks`."""

    hooks: ClassVar[Hooks] = Hooks()


def get_hooks(model_class: type[DABDETR]) -> Hooks:
    return model_class.hooks if issubclass(model_class, WithHooks) else WithHooks.hooks
