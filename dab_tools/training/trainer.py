"""What happens between steps: loading, reading the losses, saving last.pt, and stopping."""

import math
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import torch

from dab_detr import InputError, save
from dab_tools.data.batches import Batch, load_batch, load_samples
from dab_tools.data.images import check_unreadable_count
from dab_tools.data.prefetch import prefetch
from dab_tools.data.records import compute_image_keys
from dab_tools.data.transforms import Transform, TransformParams
from dab_tools.evaluation.coco_metrics import LOGGED_METRICS
from dab_tools.hooks import get_hooks
from dab_tools.training.checkpoint import (
    get_training_state,
    make_initial_progress,
    restore_training_state,
    resume_progress,
)
from dab_tools.training.ema import ExponentialMovingAverage
from dab_tools.training.runner import PendingStep, StepResult, StepRunner, TrainStep
from dab_tools.training.setup import TrainingSetup
from dab_tools.training.updater import Updater
from dab_tools.utils.console import ProgressBar, log_message
from dab_tools.utils.distributed import RANK, WORLD_SIZE
from dab_tools.utils.output_directory import LogRecord, write_json
from dab_tools.utils.signals import handle_stop_signals
from dab_tools.visualization.drawing import draw_samples, save_image

DRAWN_SAMPLE_COUNT = 8  # in labels.jpg
MAX_CONSECUTIVE_SKIPS = 5  # steps that are not finite
MAX_PENDING_STEPS = 2  # how far the host may run ahead of the device
RESERVED_LOG_KEYS = ("epoch", "step", "loss", "lr", "seconds", *LOGGED_METRICS)


class Trainer:
    """Epochs count from 0 here, and from 1 in the output."""

    def __init__(
        self,
        setup: TrainingSetup,
        train_step: TrainStep,
        optimizers: list[torch.optim.Optimizer],
        transform: Transform | None = None,
    ) -> None:
        settings = setup.settings
        self.setup = setup
        self.transform = transform
        self.directory = Path(settings.out)
        self.updater = Updater(setup.model, optimizers, setup.device_config)
        self.ema = ExponentialMovingAverage(setup.model, settings.ema)

        images_per_epoch = len(setup.train_set) * settings.repeats
        steps_per_epoch = math.ceil(images_per_epoch / settings.batch_size)
        self.total_steps = settings.epochs * steps_per_epoch
        self.progress = make_initial_progress(setup.train_set, setup.val_set, steps_per_epoch)
        # Saved in checkpoints, so that --eval can detect images that the run was trained on.
        self.image_keys = torch.zeros(0, dtype=torch.long)
        if RANK == 0:
            self.image_keys = torch.from_numpy(compute_image_keys(setup.train_set))
        self.is_dataset_unchanged = True
        if setup.resume_checkpoint:
            self.resume()

        image_count = settings.epochs * images_per_epoch
        self.runner = StepRunner(train_step, self.updater, settings.compile, image_count)
        self.pending_steps: deque[tuple[int, PendingStep]] = deque()
        self.consecutive_skips = 0
        self.received_signal = False
        self.stop_step = math.inf
        self.loss = math.nan  # of the latest step that has been read

    def resume(self) -> None:
        checkpoint = self.setup.resume_checkpoint
        assert checkpoint
        fingerprint = self.progress.labels
        self.progress = resume_progress(checkpoint, self.progress, self.setup.train_set.classes)
        self.is_dataset_unchanged = self.progress.labels == fingerprint
        if self.progress.step > self.total_steps:
            raise InputError(f"The run is already past `epochs` {self.setup.settings.epochs}.")

        restore_training_state(self.updater, self.ema, checkpoint.state)
        earlier_keys = checkpoint.state.get("training_images", self.image_keys)
        self.image_keys = torch.cat([earlier_keys, self.image_keys]).unique()
        if checkpoint.state.get("transform") and not self.transform:
            log_message("The run had a `transform`, and continues without it.")

    @contextmanager
    def start(self) -> Iterator[None]:
        """Write last.pt and settings.json, and show the progress bar inside this block."""
        model = self.setup.model
        settings = self.setup.settings
        device_config = self.setup.device_config
        self.save_checkpoint()
        resolved = asdict(model.config) | asdict(settings) | asdict(device_config)
        resolved |= {"backbone": model.backbone_name, "compile": bool(self.runner.compiled_methods)}
        write_json(self.directory / "settings.json", {"model": type(model).__name__, **resolved}, 2)

        hardware = f"{device_config.device} in {device_config.precision}"
        log_message(f"Run {self.directory}: {settings.epochs} epochs on {hardware}.")
        is_slow = not device_config.is_cuda and settings.preset == "paper"
        advice = "On a CPU, --preset quick is much faster." if is_slow else ""
        self.progress_bar = ProgressBar(self.progress.step, self.total_steps, advice)
        self.last_time = time.monotonic()
        with closing(self.progress_bar):
            yield

    @contextmanager
    def load_epoch(
        self, epoch: int, batches: list[list[TransformParams]]
    ) -> Iterator[Iterator[Batch]]:
        """Load the epoch's remaining batches. Meanwhile, Ctrl-C finishes a step and saves."""
        setup = self.setup
        if self.progress.step == 0 and RANK == 0:
            self.draw_labels([params for batch in batches for params in batch])

        def load(job: tuple[int, list[TransformParams]]) -> Batch:
            step, batch_params = job
            seed = self.get_seed(-2 - step)  # unlike the model's seeds; hash(-1) == hash(-2)
            return load_batch(batch_params, self.transform, seed, setup.device_config.is_cuda)

        first_step = epoch * self.progress.steps_per_epoch
        jobs = list(enumerate(batches, first_step))[self.progress.step - first_step :]
        setup.model.train()
        with handle_stop_signals(lambda: setattr(self, "received_signal", True)):
            yield prefetch(load, jobs, setup.device_config)

    def draw_labels(self, all_params: list[TransformParams]) -> None:
        selected = random.Random(0).sample(all_params, min(len(all_params), DRAWN_SAMPLE_COUNT))
        samples, _ = load_samples(selected, self.transform)
        image = draw_samples(samples, self.setup.train_set.classes)
        save_image(image, self.directory / "labels.jpg")

    def get_seed(self, step: int) -> int:
        """A seed depends only on the step number, so that a resumed run draws the same values."""
        return hash((self.setup.settings.seed, step, RANK))

    def run_step(self, batch: Batch, lr: float) -> None:
        model = self.setup.model
        progress = self.progress
        if progress.step % progress.steps_per_epoch == 0:
            progress.losses = {}
            progress.training_seconds = 0
            progress.skipped = 0
        torch.manual_seed(self.get_seed(progress.step))
        get_hooks(type(model)).before_step(model, progress.step / self.total_steps)
        if self.received_signal:
            self.updater.stop_vote.fill_(1)

        pending = self.runner.run(batch, lr)
        self.ema.update(progress.step)
        progress.step += 1
        progress.lr = lr
        self.pending_steps.append((progress.step, pending))
        self.finish_step(batch)

    def finish_step(self, batch: Batch) -> None:
        """Read the steps that have completed, save if that is due, and stop if requested."""
        progress = self.progress
        new_errors = [error for error in batch.unreadable if error not in progress.unreadable]
        progress.unreadable += new_errors
        is_epoch_end = progress.step % progress.steps_per_epoch == 0
        is_overdue = time.monotonic() - self.last_save_time > self.setup.settings.save_every
        if self.received_signal and WORLD_SIZE == 1:
            self.stop_step = progress.step

        self.read_steps(max_pending=MAX_PENDING_STEPS)
        must_save = is_epoch_end or bool(new_errors) or progress.step >= self.stop_step
        if must_save or is_overdue:
            self.read_steps(max_pending=0)
        seconds = self.update_clock()
        progress.training_seconds += seconds
        if must_save or (is_overdue and not self.consecutive_skips):
            self.save_checkpoint()
        if progress.step >= self.stop_step or (is_epoch_end and self.stop_step < math.inf):
            raise KeyboardInterrupt(
                f"Saved step {progress.step}; continue with --resume {self.directory}"
            )

        for error in new_errors:
            log_message(f"Skipped in training ({len(progress.unreadable)} so far): {error}", True)
        if new_errors:
            check_unreadable_count(progress.unreadable, progress.images)
        epoch = math.ceil(progress.step / progress.steps_per_epoch)
        self.progress_bar.advance(f"epoch {epoch}, loss {self.loss:.2f}", seconds, batch.num_images)

    def read_steps(self, max_pending: int) -> None:
        """Record the completed steps, and wait until at most `max_pending` remain."""
        steps = self.pending_steps
        while steps and (len(steps) > max_pending or steps[0][1].is_ready()):
            step, pending = steps.popleft()
            result = pending.wait()
            if result.should_stop:  # by that later step, every process has read this vote
                self.stop_step = min(self.stop_step, step + MAX_PENDING_STEPS)
            self.record_result(step, result)

    def record_result(self, step: int, result: StepResult) -> None:
        self.loss = sum(result.losses.values())
        if result.is_finite:
            self.consecutive_skips = 0
            self.progress.losses.setdefault("loss", []).append(self.loss)
            for name, loss in result.losses.items():
                key = f"{name}_term" if name in RESERVED_LOG_KEYS else name
                self.progress.losses.setdefault(key, []).append(loss)
            return

        self.consecutive_skips += 1
        self.progress.skipped += 1
        limit = min(MAX_CONSECUTIVE_SKIPS, self.total_steps)
        if self.consecutive_skips >= limit and self.stop_step == math.inf:
            raise InputError(
                f"The loss or its gradient was NaN or infinite {limit} times in a row, up to step "
                f"{step}. None of those reached {self.directory}/last.pt. Use a lower `lr`."
            )
        log_message(f"Skipped step {step}: its loss or gradient is not finite.")

    def update_clock(self) -> float:
        """Add the time since the previous call to the run's total, and return it."""
        seconds = time.monotonic() - self.last_time
        self.last_time += seconds
        self.progress.seconds += seconds
        return seconds

    def save_checkpoint(self) -> None:
        if RANK == 0:
            save(
                self.setup.model,
                self.directory / "last.pt",
                settings=asdict(self.setup.settings),  # with "auto" unresolved
                transform=bool(self.transform),
                training_images=self.image_keys,
                **get_training_state(self.updater, self.ema, self.progress),
            )
        self.last_save_time = time.monotonic()

    def summarize_epoch(self) -> LogRecord:
        """Return the training half of the log record of the epoch that has just ended."""
        self.update_clock()
        progress = self.progress
        record: LogRecord = {
            "epoch": progress.step // progress.steps_per_epoch,
            "step": progress.step,
        }
        record |= {name: fmean(losses) for name, losses in progress.losses.items() if losses}
        image_count = progress.images * self.setup.settings.repeats
        return record | {
            "lr": progress.lr,
            "images_per_s": image_count / progress.training_seconds,
            "seconds": progress.seconds,
            "skipped_steps": progress.skipped,
            "unreadable": len(progress.unreadable),
        }
