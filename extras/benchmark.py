"""Measure this project beside its baseline, in one process.

    python extras/benchmark.py --coco DIR [--only train evaluation inference scale]
    python extras/benchmark.py --coco SMALL_DIR --only finetune

The baseline is transformers' DAB-DETR, with our precision, loader and shape-grouped batches,
channels-last and fused AdamW. In `finetune` it is COCO-trained DETR.
"""

import argparse
import gc
import json
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import DABDETR, Config, detect, save
from dab_tools.data.batches import Batch, load_batch
from dab_tools.data.prefetch import prefetch
from dab_tools.data.records import Split
from dab_tools.hooks import EvaluationContext, Hooks
from dab_tools.training.runner import PendingStep, StepRunner
from dab_tools.training.trainer import MAX_PENDING_STEPS
from dab_tools.training.updater import Updater
from dab_tools.utils.console import exit_on_input_error, log_message
from dab_tools.utils.device import configure_device, enable_huge_pages
from dab_tools.utils.output_directory import read_log
from extras import peer
from extras.detr import DETR

COCO_TRAIN_IMAGES = 118_287
COCO_VAL_IMAGES = 5_000
COCO_CLASSES = 91
COCO_BOXES_PER_IMAGE = 7.29
LR = 1e-5
KERNEL_GROUPS = {  # a kernel belongs to the first group whose pattern matches its name
    "compiled pointwise and reductions": "^triton",
    "attention": "fmha|flash|sdpa|attention",
    "convolution": "conv|fprop|dgrad|wgrad",
    "matrix multiplication": "gemm|nvjet|cutlass|splitK",
    "optimizer and clipping": "multi_tensor|lpnorm",
    "copies": "(?i)memcpy|memset",
    "other": "",
}


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def repeat_records(data: Split, count: int) -> Split:
    return replace(data, records=(data.records * math.ceil(count / len(data)))[:count])


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.device_config = configure_device(args.device)
        self.is_cuda = self.device_config.is_cuda
        self.train_set, self.val_set = train.read_coco(args.coco)
        classes = self.train_set.classes
        unused = [f"unused {index}" for index in range(len(classes), COCO_CLASSES)]
        self.config = Config(classes=(*classes, *unused), size=args.size)
        self.images_per_second = math.nan  # of our fastest training setting

    def make_updater(self) -> Updater:
        gc.collect()  # so that the previous measurement's memory counts as free
        torch.manual_seed(0)
        model = self.device_config.prepare(DABDETR(self.config).load_imagenet())
        return Updater(model, train.make_optimizers(model, train.Settings()), self.device_config)

    # ---- Training ----

    def run_train(self) -> None:
        epoch = repeat_records(self.train_set, COCO_TRAIN_IMAGES)
        batches = train.make_epoch_batches(epoch, self.config, train.Settings(), 0)
        self.batches = batches[: self.args.steps or (32 if self.is_cuda else 1)]
        pixels = [math.prod(params.shape) for batch in self.batches for params in batch]
        log_message(f"Training, JPEG to optimizer step, {sum(pixels) / len(pixels):,.0f} pixels")

        settings = {"--no-compile": False}
        can_compile = self.is_cuda or self.args.compile
        settings |= {"--compile": True} if can_compile else {}
        rates = [self.measure_our_training(name, compile) for name, compile in settings.items()]
        self.images_per_second = max(rates)

        baseline_rates = [self.measure_baseline_training(False)]
        baseline_rates += [self.measure_baseline_training(True)] if can_compile else []
        log_message(f"  best against best: {max(rates) / max(baseline_rates):.2f}x")

    def measure_our_training(self, name: str, compile: bool) -> float:
        runner = StepRunner(train.train_step, self.make_updater(), compile)
        pending: list[PendingStep] = []

        def run_step(batch: Batch) -> None:  # it reads its losses as late as the trainer does
            pending.append(runner.run(batch, LR))
            if len(pending) > MAX_PENDING_STEPS:
                pending.pop(0).wait()

        return self.measure_training(f"ours, {name}", run_step, profile=compile)

    def measure_baseline_training(self, compile: bool) -> float:
        model = peer.make_model(self.device_config, compile)
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
        run_step = partial(peer.train_step, model, optimizer, self.make_updater())
        return self.measure_training("baseline, compiled" if compile else "baseline", run_step)

    def measure_training(
        self, name: str, run_step: Callable[[Batch], None], profile: bool = False
    ) -> float:
        def run_passes(count: int) -> None:
            load = partial(load_batch, pin_memory=self.is_cuda)
            for batch in prefetch(load, self.batches * count, self.device_config):
                run_step(batch)

        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        # The warm-up compiles, builds cuDNN's plans and captures the graphs.
        warmup_seconds = measure_seconds(partial(run_passes, 1))
        pass_count = 3 if self.is_cuda else 2
        image_count = pass_count * sum(map(len, self.batches))
        rate = image_count / measure_seconds(partial(run_passes, pass_count))

        line = f"  {name:22}{rate:8.2f} images/s, after {warmup_seconds:.0f} s of warm-up"
        if self.is_cuda:
            line += f"; peak reserved memory {torch.cuda.max_memory_reserved() / 1e9:.1f} GB"
        log_message(line)
        if profile and self.is_cuda:
            log_kernel_times(partial(run_passes, 1), len(self.batches))
        return rate

    # ---- Evaluation and checkpoints ----

    def run_evaluation(self) -> None:
        updater = self.make_updater()
        model = updater.model
        data = repeat_records(self.val_set, COCO_VAL_IMAGES if self.is_cuda else 8)
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(None):
            context = EvaluationContext(data, self.device_config, 0.3, Path(directory))
            first, later = (
                measure_seconds(lambda: Hooks[DABDETR]().score(model, context)) for _ in "12"
            )

            # AdamW's state is two more copies of the weights.
            state = [[p.clone(), p.clone()] for p in updater.parameters]
            saving = measure_seconds(lambda: save(model, f"{directory}/last.pt", optimizer=state))
            saving += measure_seconds(lambda: save(model, f"{directory}/best.pt"))

        log_message(
            f"Evaluating {len(data):,} images: {later:.1f} s ({first:.1f} s the first time)"
        )
        log_message(f"Saving last.pt and best.pt: {saving:.1f} s")
        if self.is_cuda and not math.isnan(self.images_per_second):
            epoch_seconds = COCO_TRAIN_IMAGES / self.images_per_second
            overhead = (later + saving) / epoch_seconds
            log_message(f"  together {overhead:.1%} of a COCO epoch of {epoch_seconds:.0f} s")

    # ---- Inference ----

    def run_inference(self) -> None:
        model = self.make_updater().model.eval()
        baseline = peer.make_model(self.device_config)
        all_paths = [record.path for record in self.val_set.records]

        for count, rounds in [(1, 30), (64, 5)] if self.is_cuda else [(1, 3), (8, 1)]:
            paths = all_paths[:count]
            functions: dict[str, Callable] = {"ours": partial(detect, model, paths)}
            for batch_size in sorted({1, min(count, 4), min(count, 16)}):
                name = f"baseline, batch {batch_size}"
                functions[name] = partial(peer.detect, baseline, paths, batch_size, self.config)

            seconds: dict[str, list[float]] = {name: [] for name in functions}
            for _ in range(1 + rounds):  # alternating; the first round is the warm-up
                for name, function in functions.items():
                    with self.device_config.autocast():
                        seconds[name].append(measure_seconds(function))
            log_message(f"detect on {len(paths)} files, from JPEG to boxes")
            ours = median(seconds["ours"][1:])
            for name, (_, *timed) in seconds.items():
                rate = len(paths) / median(timed)
                log_message(f"  {name:22}{rate:8.2f} images/s; ours is {median(timed) / ours:.2f}x")

    # ---- Reading a dataset of COCO's size ----

    def run_scale(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            write_large_dataset(self.train_set, Path(directory))
            start = time.perf_counter()
            with redirect_stdout(None):
                data, _ = train.read_coco(directory, "train")
            reading = time.perf_counter() - start
        planning = measure_seconds(
            lambda: train.make_epoch_batches(data, Config(), train.Settings(), 0)
        )
        log_message(
            f"Reading {len(data):,} images: {reading:.1f} s; an epoch's batches: {planning:.1f} s"
        )

    # ---- Time to equal AP ----

    def run_finetune(self) -> None:
        """Measure when `quick` reaches the final AP of a fine-tuned COCO-trained DETR."""
        root = Path(time.strftime("runs/benchmark-%m%d-%H%M%S"))

        def run_training(name: str, model_class: type[DABDETR], *flags: str) -> list[dict]:
            common = ["--coco", self.args.coco, "--device", self.device_config.device]
            with redirect_stdout(None):
                train.main([*common, "--out", str(root / name), *flags], model_class)
            log = read_log(root / name)
            log_message(f"{name}: {log[-1]['ap']:.1f} AP after {log[-1]['seconds']:.0f} s")
            return log

        log = run_training("quick", DABDETR, "--preset", "quick")
        flags = ["--weights", "facebook/detr-resnet-50", "--size", str(self.args.peer_size)]
        baseline = run_training("baseline", DETR, *flags, "--epochs", "6")[-1]
        times = [record["seconds"] for record in log if record["ap"] >= baseline["ap"]]
        result = f"after {times[0]:.0f} s" if times else "in no epoch"
        log_message(f"quick reaches the baseline's AP {result}")


def log_kernel_times(function: Callable[[], None], step_count: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        measure_seconds(function)
    milliseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profile.key_averages():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            group = next(
                key for key, pattern in KERNEL_GROUPS.items() if re.search(pattern, event.key)
            )
            for key in (group, "all kernels"):
                milliseconds[key] += event.self_device_time_total / 1000 / step_count
                launches[key] += event.count / step_count
    for group, duration in milliseconds.most_common():
        log_message(f"    {group:36}{duration:6.1f} ms a step, in {launches[group]:,.0f} launches")


def write_large_dataset(data: Split, directory: Path) -> None:
    """Write annotations with as many images and polygons as COCO has, for links to `data`."""
    rng = random.Random(0)
    images = []
    for index, record in enumerate(repeat_records(data, COCO_TRAIN_IMAGES).records):
        (directory / f"{index}.jpg").symlink_to(Path(record.path).resolve())
        width, height = record.size
        images.append({"id": index, "file_name": f"{index}.jpg", "width": width, "height": height})

    polygons = [[round(rng.uniform(0, 400), 2) for _ in range(56)]]
    annotations = []
    for index in range(round(COCO_BOXES_PER_IMAGE * len(images))):
        x, y, w, h = (round(rng.uniform(2, 100), 2) for _ in range(4))
        ids = {"id": index, "image_id": rng.randrange(len(images)), "category_id": index % 80}
        annotations.append(ids | {"bbox": [x, y, w, h], "area": w * h, "segmentation": polygons})
    categories = [{"id": label, "name": str(label)} for label in range(80)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "train.json").write_text(json.dumps(content))


def main(argv: list[str] | None = None) -> None:
    default_parts = ["train", "evaluation", "inference"]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--coco", required=True, help="a COCO directory with up to 91 classes")
    parts = [*default_parts, "scale", "finetune"]
    parser.add_argument("--only", nargs="+", choices=parts, default=default_parts)
    parser.add_argument("--compile", action="store_true", help="compile on a CPU too")
    parser.add_argument("--steps", type=int, default=0, help="distinct training batches")
    parser.add_argument("--size", type=int, default=Config.size, help="as for train.py")
    parser.add_argument("--peer-size", type=int, default=256, help="DETR's --size in `finetune`")
    parser.add_argument("--device", default="auto", help="as for train.py")
    args = parser.parse_args(argv)

    enable_huge_pages()
    with exit_on_input_error():
        benchmark = Benchmark(args)
        device = torch.cuda.get_device_name() if benchmark.is_cuda else "CPU"
        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        log_message(f"{device}, {benchmark.device_config}, {versions}")
        for part in args.only:
            getattr(benchmark, f"run_{part}")()


if __name__ == "__main__":
    main()
