"""Train variants over several seeds, and write table.md and convergence.png.

    python extras/ablate.py --out runs/ablation --demo --epochs 2
    python extras/ablate.py --out runs/mine --coco DIR --rows dab detr "--decoder-layers 2"
    python extras/ablate.py --out runs/mine --coco DIR --rows dab "mine.py:Mine --its-flag 2"

Flags of train.py before --rows apply to every run. Each run has a run directory, OUT/ROW-SEED.
Repeat the command to resume after an interrupt, or to add rows and seeds. A run whose code, data or
settings have changed is moved to OUT/old and trained again.
"""

import argparse
import ast
import hashlib
import inspect
import json
import multiprocessing
import os
import re
import sys
import threading
import timeit
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from functools import partial
from itertools import batched, count, cycle, islice
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import DABDETR, Config, InputError, detect, load, read_checkpoint, wrap_errors
from dab_tools import cli
from dab_tools.data.records import Split, compute_fingerprint
from dab_tools.data.shapes import draw_shapes
from dab_tools.hooks import get_hooks
from dab_tools.training import options, presets, setup
from dab_tools.training.options import DATA_OPTIONS, Command, SettingValues, build_dataclass
from dab_tools.training.variants import apply_limits
from dab_tools.utils import console
from dab_tools.utils.device import configure_device
from dab_tools.utils.output_directory import lock_output_directory, read_log, write_json
from extras.model_classes import MODEL_CLASSES, import_model_class

# ---- Rows ----


class Variant(NamedTuple):
    title: str
    flags: str = ""
    published_ap: str = ""  # on COCO, from the DAB-DETR paper unless it names another
    model_class: type[DABDETR] = DABDETR


BASELINE = "dab"
ROWS = {
    "dab": Variant("DAB-DETR"),
    "paper-init": Variant("The paper's initialization", "--no-anchored", "42.2; DC5 45.7"),
    "detr": Variant("DETR", "", "42.0 after 500 epochs", MODEL_CLASSES["DETR"]),
    "conditional": Variant("Conditional DETR", "", "40.9", MODEL_CLASSES["ConditionalDETR"]),
    "patterns": Variant("Anchor DETR", "", "DC5 44.2", MODEL_CLASSES["AnchorDETR"]),
    "no-update": Variant("No anchor update", "--no-update", "DC5 44.0"),
    "no-modulation": Variant("No modulation", "--no-modulate", "DC5 45.0"),
    "points": Variant("Points, no modulation", "--points --no-modulate", "DC5 44.0"),
    "temperature": Variant("Temperature 10000", "--temperature 10000", "DC5 44.4"),
    "denoising": Variant("Query denoising", "", "44.1 (DN-DETR)", MODEL_CLASSES["DenoisingDETR"]),
    **{
        name: Variant(f"Dense, {name} anchors", f"--shapes {name}", "", MODEL_CLASSES["Dense"])
        for name in ("identical", "uniform", "k-means")
    },
    "smca": Variant("Gaussian prior (SMCA)", model_class=MODEL_CLASSES["SMCA"]),
    "deformable": Variant("Deformable cross-attention", model_class=MODEL_CLASSES["Deformable"]),
    "sam": Variant("Salient points (SAM-DETR)", model_class=MODEL_CLASSES["SAMDETR"]),
    "vit": Variant("DINOv2 ViT backbone", model_class=MODEL_CLASSES["ViTDETR"]),
}


def parse_row(row: str) -> Variant:
    """Parse a key of ROWS or FILE.py:CLASS, optionally followed by flags; or flags alone."""
    name, dashes, remainder = f" {row}".partition(" --")
    name, flags = name.strip(), dashes + remainder
    if not name:
        return Variant(row, flags)
    if name in ROWS:
        base = ROWS[name]
        published_ap = "" if flags else base.published_ap
        return Variant(base.title + flags, base.flags + flags, published_ap, base.model_class)
    if ":" not in name:
        raise InputError(f"{name} is not a flag, FILE.py:CLASS, or one of {', '.join(ROWS)}.")
    model_class = import_model_class(name)
    return Variant(model_class.__name__ + flags, flags, model_class=model_class)


def get_directory_name(row: str, seed: int) -> str:
    if row in ROWS:
        return f"{row}-{seed}"
    name = re.sub(r"\W+", "_", parse_row(row).title).strip("_")
    return f"{name}_{zlib.crc32(row.encode()):08x}-{seed}"  # two files may share a class name


# ---- Settings: a row differs from the baseline only in what it specifies ----


def read_splits(values: SettingValues) -> tuple[Split, Split]:
    return setup.read_splits(build_dataclass(options.Options, values))


def parse_shared_command(argv: list[str], output_directory: Path) -> tuple[Command, Split, Split]:
    """Return the flags that apply to every run, and their training and validation splits."""
    command = cli.parse_command(argv, __doc__, Config, train.Settings)
    cli_args = command.cli_args
    if command.mode not in ("train", "demo") or "seed" in cli_args:
        raise InputError("--eval, --predict, --resume and --seed are not supported; see --seeds.")

    if not cli_args.keys() & DATA_OPTIONS:
        if not (output_directory / "shapes/val.json").exists():  # this file is written last
            draw_shapes(output_directory / "shapes")
        cli_args["coco"] = os.path.abspath(output_directory / "shapes")
    train_set, val_set = read_splits(cli_args)
    if not train_set:
        raise InputError("The dataset has no training images. Pass --train-json.")
    if command.mode == "train" and len(train_set) < presets.PAPER_MIN_IMAGES:
        cli_args.setdefault("preset", "small")  # it has learned anchors, as in the paper
    return command, train_set, val_set


def resolve_flags(
    shared: Command, overrides: SettingValues, model_class: type[DABDETR], train_set: Split
) -> SettingValues:
    """Return the value that train.py would use for each of its flags."""
    command = shared._replace(cli_args=shared.cli_args | overrides)
    checkpoint = setup.read_command_checkpoint(command, model_class)
    config, settings, _ = setup.resolve_settings(
        command, model_class, checkpoint, train_set, train.Settings
    )
    flag_names = cli.get_flag_names(type(config), train.Settings)
    values = asdict(config) | asdict(settings)
    return {
        name: value for name, value in values.items() if name in flag_names and value is not None
    }


def get_class_defaults(model_class: type[DABDETR]) -> SettingValues:
    """Return the settings that a class changes, in its `preset` or its Config's defaults."""
    defaults, paper = asdict(model_class.config_class()), asdict(Config())
    changed = {name: defaults[name] for name in paper if defaults[name] != paper[name]}
    return changed | model_class.preset


def resolve_row_settings(row: str, shared: Command, train_set: Split) -> SettingValues:
    """Return the baseline's settings, with only the changes of the row's class and flags.

    A preset alone would change more: for example, it lowers the learning rate of a wider model.
    """
    _, flags, _, model_class = parse_row(row)
    if "ap" not in get_hooks(model_class).metrics:
        raise InputError(f"The table compares box AP, which {model_class.__name__} does not log.")
    argv = ["--demo", *flags.split()]  # parse_command requires a mode
    row_args = cli.parse_command(argv, __doc__, model_class.config_class, train.Settings).cli_args
    if row_args.keys() & (DATA_OPTIONS | {"split", "seed", "out"}):
        raise InputError(f"Row {row} sets the dataset, --seed or --out, which all rows share.")

    # The class's limits override a shared flag, but reject one of the row's own.
    overrides = apply_limits(shared.cli_args, row_args, model_class) | row_args
    standalone = resolve_flags(shared, overrides, model_class, train_set)
    if "preset" in row_args:
        return standalone

    baseline = resolve_flags(shared, {}, DABDETR, train_set)
    if standalone["preset"] != baseline["preset"]:
        raise InputError(
            f"Row {row} requires --preset {standalone['preset']}, but {BASELINE} has "
            f"{baseline['preset']}. Pass that preset before --rows."
        )
    defaults = get_class_defaults(model_class)
    defaults = {name: defaults[name] for name in defaults.keys() - shared.cli_args.keys()}
    values = baseline | defaults | row_args
    values |= apply_limits(values, row_args, model_class)
    return resolve_flags(shared, values, model_class, train_set)


# ---- Fingerprints: a run is reused only if all of its inputs are unchanged ----

Fingerprint = set[tuple[str, str]]  # each input's name, and its value or hash

FINGERPRINT_FILE = "stamp.json"
# The dataset and the weights are hashed by content, and the other flags do not affect results.
UNTRACKED_FLAGS = DATA_OPTIONS | {"weights", "out", "workers", "micro_batch", "save_every"}
LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}


def compute_hash(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def iterate_imported_names(tree: ast.Module) -> Iterator[str]:
    """Yield each dotted name that may be a module: for `from a import b`, both a and a.b."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""
            yield from (package + alias.name for alias in node.names)
            yield node.module or ""


def iterate_imported_files(path: Path, tree: ast.Module) -> Iterator[Path]:
    """Yield the project's and the user's files, and skip installed libraries."""
    roots = [path.parent, *map(Path, sys.path)]
    roots = [root for root in roots if root.name not in LIBRARY_DIRECTORIES]
    for name in iterate_imported_names(tree):
        parts = name.split(".")
        if name and parts[0] not in sys.stdlib_module_names:
            for module in (root.joinpath(*parts) for root in roots):
                candidates = [module.with_suffix(".py"), module / "__init__.py"]
                yield from (file.resolve() for file in candidates if file.is_file())


def fingerprint_code(model_class: type[DABDETR]) -> Fingerprint:
    """Hash train.py, the class's file and all their imports, ignoring comments and formatting."""
    fingerprint = set()
    visited = set()
    pending = {Path(inspect.getfile(source)).resolve() for source in (train, model_class)}
    while pending:
        path = pending.pop()
        visited.add(path)
        with wrap_errors(path, OSError, SyntaxError):
            tree = ast.parse(path.read_bytes())
        fingerprint.add((path.name, compute_hash([ast.unparse(tree).encode()])))
        pending |= set(iterate_imported_files(path, tree)) - visited
    return fingerprint


def fingerprint_dataset(*splits: Split) -> Fingerprint:
    paths = [Path(record.path) for split in splits for record in split.records]
    return {
        ("images", compute_hash(path.read_bytes() for path in paths)),
        ("labels", compute_fingerprint(*splits)),
        ("classes", str(splits[0].classes)),
        ("split sizes", str([len(split) for split in splits])),
    }


def fingerprint_row(row: str, values: SettingValues) -> Fingerprint:
    model_class = parse_row(row).model_class
    flags = {
        console.format_flag(name): str(values[name]) for name in values.keys() - UNTRACKED_FLAGS
    }
    if values["weights"]:
        tensors = read_checkpoint(values["weights"], model_class).weights.values()
        flags["--weights"] = compute_hash(tensor.float().numpy().tobytes() for tensor in tensors)
    return set(flags.items()) | fingerprint_code(model_class)


def describe_changes(before: Fingerprint, after: Fingerprint) -> str:
    """Name the inputs that differ. The result is empty if none does."""
    names = sorted({name for name, _ in before ^ after})
    return f"{console.format_examples(names)} changed" if names else ""


# ---- Training ----


class Job(NamedTuple):
    directory: Path
    row: str
    seed: int
    values: SettingValues
    fingerprint: Fingerprint


def get_stale_reason(job: Job) -> str:
    """Return why the job's existing run cannot be reused, or "" if it can or there is none."""
    try:
        pairs = json.loads((job.directory / FINGERPRINT_FILE).read_bytes())
    except (OSError, ValueError):
        return f"it has no readable {FINGERPRINT_FILE}" if job.directory.exists() else ""
    return describe_changes(set(map(tuple, pairs)), job.fingerprint)


def archive_stale_runs(jobs: list[Job], output_directory: Path) -> None:
    """Move the stale runs to OUT/old/N, with the table that reported them."""
    reasons = {job.directory: reason for job in jobs if (reason := get_stale_reason(job))}
    if not reasons:
        return

    candidates = (output_directory / "old" / str(number) for number in count(1))
    archive = next(directory for directory in candidates if not directory.exists())
    paths = [output_directory / "table.md", output_directory / "convergence.png"]
    for directory, reason in reasons.items():
        console.log_message(f"Moving {directory} to {archive} and training it again: {reason}.")
        paths += [directory, Path(f"{directory}.txt")]
    with wrap_errors(f"Cannot move the stale runs to {archive}", OSError):
        archive.mkdir(parents=True)
        for path in filter(Path.exists, paths):
            path.rename(archive / path.name)


def run_job(job: Job) -> None:
    """Start or resume one run, with its console output in OUT/ROW-SEED.txt."""
    with redirect_stdout(None):
        splits = read_splits(job.values)
    fingerprint = fingerprint_row(job.row, job.values) | fingerprint_dataset(*splits)
    if changes := describe_changes(job.fingerprint, fingerprint):
        raise InputError(f"{changes} during the ablation. Run the command again.")
    write_json(job.directory / FINGERPRINT_FILE, sorted(fingerprint))

    values = job.values | {"seed": job.seed, "out": str(job.directory)}
    if (job.directory / "last.pt").exists():
        values = {name: values[name] for name in options.RESUME_OVERRIDES & values.keys()}
        values["resume"] = str(job.directory)
    argv = [console.format_flag_value(*item).replace(" ", "=", 1) for item in values.items()]
    with open(f"{job.directory}.txt", "a") as log, redirect_stdout(log), redirect_stderr(log):
        train.main(argv, parse_row(job.row).model_class)
    console.log_message(f"Finished {job.directory}")


def init_worker(thread_count: int) -> None:
    def exit_with_parent() -> None:  # otherwise a run would continue after this script is killed
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    torch.set_num_threads(thread_count)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def run_jobs(jobs: list[Job], worker_count: int) -> None:
    thread_count = max(torch.get_num_threads() // worker_count, 1)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(worker_count, spawn, init_worker, (thread_count,)) as pool:
        for group in batched(jobs, worker_count):  # no job is queued, so Ctrl-C starts no new run
            list(pool.map(run_job, group))


# ---- The table and the plot ----

TIMED_IMAGE_COUNT = 20
COLOR_COUNT = 10  # the length of matplotlib's color cycle


class Result(NamedTuple):
    variant: Variant
    differences: str  # the settings that differ from the baseline's, as flags
    ap: np.ndarray  # (seeds, epochs)
    training_seconds: float  # the mean over seeds
    parameter_count: int
    latency_ms: float


def measure_latency_ms(model: DABDETR, values: SettingValues, data: Split) -> float:
    """Time `detect` on single images. The median excludes the warmup of the first call."""
    names = ("device", "precision", "workers", "micro_batch")
    device_config = configure_device(*(values[name] for name in names))
    model = device_config.prepare(model)
    images = (data[index][0] for index in islice(cycle(range(len(data))), TIMED_IMAGE_COUNT))
    with device_config.autocast():  # `detect` returns CPU tensors, so it synchronizes with a GPU
        seconds = [timeit.timeit(partial(detect, model, [image]), number=1) for image in images]
    return 1000 * float(np.median(seconds))


def collect_result(jobs: list[Job], baseline: SettingValues, data: Split) -> Result:
    """Summarize the finished runs of one row."""
    variant, values = parse_row(jobs[0].row), jobs[0].values
    differing = [name for name in baseline if values[name] != baseline[name]]
    logs = [[record for record in read_log(job.directory) if "epoch" in record] for job in jobs]
    model = load(jobs[0].directory, variant.model_class)
    return Result(
        variant,
        differences=" ".join(console.format_flag_value(name, values[name]) for name in differing),
        ap=np.array([[record["ap"] for record in log] for log in logs]),
        training_seconds=float(np.mean([log[-1]["seconds"] for log in logs])),
        parameter_count=sum(parameter.numel() for parameter in model.parameters()),
        latency_ms=measure_latency_ms(model, values, data),
    )


def format_table(results: dict[str, Result], seeds: list[int]) -> str:
    """Report the last epoch's AP, because the best epoch's would favor a noisy variant."""
    rows = []
    for row, result in results.items():
        ap = result.ap[:, -1]
        deviation = f" ± {ap.std(ddof=1):.1f}" if len(seeds) > 1 else ""
        paired = ""
        if BASELINE in results and row != BASELINE:  # one seed gives both rows the same batches
            paired = ", ".join(f"{gap:+.1f}" for gap in ap - results[BASELINE].ap[:, -1])
        cells = {
            "Variant": result.variant.title,
            f"Changes from `{BASELINE}`": result.differences,
            f"AP, seeds {seeds}": f"{ap.mean():.1f}{deviation}",
            "Range": f"{ap.min():.1f} to {ap.max():.1f}",
            f"AP minus `{BASELINE}`, per seed": paired,
            "Training (s)": f"{result.training_seconds:.0f}",
            "Parameters": f"{result.parameter_count:,}",
            "Latency (ms)": f"{result.latency_ms:.1f}",
            "Published COCO AP": result.variant.published_ap,
        }
        rows.append(cells)

    header = list(rows[0])
    lines = [header, ["---"] * len(header), *(cells.values() for cells in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot_convergence(results: dict[str, Result], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(9, 5), layout="constrained")
    for index, result in enumerate(results.values()):
        ap = np.pad(result.ap, [(0, 0), (1, 0)])  # AP is 0 before the first epoch
        epochs = np.arange(ap.shape[1])
        color = f"C{index}"
        style = ".-" if index < COLOR_COUNT else ".--"
        axes.plot(epochs, ap.mean(axis=0), style, color=color, label=result.variant.title)
        axes.fill_between(epochs, ap.min(axis=0), ap.max(axis=0), alpha=0.12, color=color, lw=0)
    axes.set(title="Convergence: mean and range over seeds", xlabel="epoch", ylabel="validation AP")
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=120)
    plt.close(figure)


# ---- The command line ----


def run_ablation(
    argv: list[str], rows: list[str], seeds: list[int], output_directory: Path, worker_count: int
) -> None:
    shared, train_set, val_set = parse_shared_command(argv, output_directory)
    settings = {row: resolve_row_settings(row, shared, train_set) for row in rows}
    dataset_fingerprint = fingerprint_dataset(train_set, val_set)
    fingerprints = {row: fingerprint_row(row, settings[row]) | dataset_fingerprint for row in rows}
    jobs = []
    for seed in seeds:
        for row in rows:
            directory = output_directory / get_directory_name(row, seed)
            jobs.append(Job(directory, row, seed, settings[row], fingerprints[row]))

    archive_stale_runs(jobs, output_directory)
    run_jobs(jobs, worker_count)

    baseline = resolve_row_settings(BASELINE, shared, train_set)
    results = {
        row: collect_result([job for job in jobs if job.row == row], baseline, val_set or train_set)
        for row in rows
    }
    plot_convergence(results, output_directory / "convergence.png")
    table = format_table(results, seeds)
    (output_directory / "table.md").write_text(table, encoding="utf-8")
    print(table)


def escape_rows(argv: list[str]) -> list[str]:
    """Prefix each row with a space, so that argparse reads a row like --no-update as a value."""
    arguments = [*cli.iterate_arguments(Config), *cli.iterate_arguments(train.Settings)]
    names = [name for name, keywords in arguments if "action" in keywords]  # the boolean flags
    switches = {console.format_flag_value(name, on) for name in names for on in (True, False)}

    escaped = []
    is_after_rows = False
    for arg in argv:
        is_row = is_after_rows and (arg in switches or " " in arg or not arg.startswith("-"))
        escaped.append(f" {arg}" if is_row else arg)
        is_after_rows = is_row or arg == "--rows"
    return escaped


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--out", required=True, help="output directory for all runs")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--jobs", type=int, default=1, help="parallel runs, which share the cores")
    args, train_argv = parser.parse_known_args(escape_rows(sys.argv[1:] if argv is None else argv))
    if args.jobs < 1:
        parser.error(f"--jobs must be >= 1, got {args.jobs}")

    rows = list(dict.fromkeys(row.strip() for row in args.rows))
    seeds = list(dict.fromkeys(args.seeds))
    with (
        console.exit_on_input_error(cli.get_flag_names(Config, train.Settings)),
        lock_output_directory(os.path.expanduser(args.out)) as output_directory,
    ):
        run_ablation(train_argv, rows, seeds, output_directory, args.jobs)


if __name__ == "__main__":
    main()
