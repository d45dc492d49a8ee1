"""What happens between epochs: validation, best.pt, log.jsonl, and the final report."""

import math
from collections.abc import Callable

from dab_detr import DABDETR, load, save
from dab_tools.data.records import Split
from dab_tools.hooks import EvaluationContext, EvaluationReport, get_hooks
from dab_tools.training.trainer import Trainer
from dab_tools.utils.console import log_message
from dab_tools.utils.distributed import RANK, all_gather
from dab_tools.utils.output_directory import LogRecord, append_log, read_log
from dab_tools.visualization.plots import METRIC_TITLES, draw_curves

EpochCallback = Callable[[LogRecord], object]


class Validator:
    def __init__(self, trainer: Trainer, on_epoch_end: EpochCallback | None = None) -> None:
        self.trainer = trainer
        self.setup = trainer.setup
        self.directory = trainer.directory
        self.on_epoch_end = on_epoch_end
        self.hooks = get_hooks(type(self.setup.model))
        self.metric = self.hooks.metrics[0]  # AP, for a detector
        log = [record for record in read_log(self.directory) if "epoch" in record]
        self.records = {record["epoch"]: record for record in log}
        self.best_score: float | None = None  # determined at the first validation

    def get_first_epoch(self) -> int:
        """Return the epoch to continue with. It may be fully trained, but not yet validated."""
        progress = self.trainer.progress
        epoch, steps = divmod(progress.step, progress.steps_per_epoch)
        return epoch - 1 if epoch and not steps and epoch not in self.records else epoch

    def evaluate(self, model: DABDETR, data: Split, final: bool) -> EvaluationReport:
        """A `final` evaluation also writes results.json and the plots."""
        threshold = self.setup.settings.threshold
        context = EvaluationContext(
            data, self.setup.device_config, threshold, self.directory, final
        )
        return self.hooks.score(model, context)

    def load_best_model(self) -> DABDETR:
        all_gather(None)  # waits until rank 0 has written it
        model = load(self.directory / "best.pt", type(self.setup.model))
        return self.setup.device_config.prepare(model)

    def find_best_score(self, epoch: int) -> float:
        """Return the score of best.pt: from the log if that is comparable, or by evaluating it."""
        if not all_gather((self.directory / "best.pt").exists())[0]:
            return -math.inf
        if self.trainer.is_dataset_unchanged and self.records.keys() >= set(range(1, epoch)):
            return max((record[self.metric] for record in self.records.values()), default=-math.inf)
        return self.evaluate(self.load_best_model(), self.setup.val_set, False).metrics[self.metric]

    def validate(self) -> bool:
        """Evaluate and log the epoch that has just ended. Return True if it is the run's last."""
        setup = self.setup
        epoch = self.trainer.progress.step // self.trainer.progress.steps_per_epoch
        is_last = epoch == setup.settings.epochs
        is_final = is_last and not setup.test_set
        if self.best_score is None:
            self.best_score = self.find_best_score(epoch)

        with self.trainer.ema.apply_to_model():
            report = self.evaluate(setup.model, setup.val_set, is_final)
            score = report.metrics[self.metric]
            if score >= self.best_score and RANK == 0:  # a tie goes to the later weights
                self.best_score = score
                save(
                    setup.model, self.directory / "best.pt", training_images=self.trainer.image_keys
                )

        record = self.records[epoch] = self.trainer.summarize_epoch() | report.metrics
        names = ("loss", *self.hooks.metrics, "images_per_s", "seconds")
        values = [f"{name} {record[name]:.2f}" for name in names if name in record]
        log_message("  ".join([f"epoch {epoch}", *values]))
        should_stop = RANK == 0 and self.on_epoch_end and self.on_epoch_end(record)
        is_last = all_gather(bool(should_stop))[0] or is_last
        if is_last:
            self.report_results(record, report if is_final else None)
        append_log(self.directory, record)  # last, so that --resume repeats an interrupted report
        return is_last

    def report_results(self, record: LogRecord, report: EvaluationReport | None) -> None:
        """Print the final `report`. If it is None, evaluate first, and update `record`."""
        setup = self.setup
        if setup.test_set:
            report = self.evaluate(self.load_best_model(), setup.test_set, final=True)
            record["test"] = report.metrics
            log_message("Results of best.pt on the test split:")
            report.log_summary()
            return

        if not report:
            with self.trainer.ema.apply_to_model():
                report = self.evaluate(setup.model, setup.val_set, final=True)
            record |= report.metrics
        report.log_summary()
        if self.best_score is not None and record[self.metric] < self.best_score:
            log_message(
                "These results and plots are of the last epoch. best.pt is from an earlier one, "
                f"with {METRIC_TITLES.get(self.metric, self.metric)} {self.best_score:.2f}; "
                f"--eval --weights {self.directory} reports on it."
            )

    def finish(self) -> LogRecord:
        """Draw the curves, and return the last log record."""
        if RANK == 0:
            draw_curves([self.directory], self.directory / "curves.png")
            self.hooks.after_training(self.setup.model, self.setup.train_set, self.directory)
        images = sorted(path.name for path in self.directory.glob("*.[jp][pn]g"))
        log_message(f"The run has finished. {self.directory} has best.pt, {', '.join(images)}.")
        return self.records[max(self.records)]
