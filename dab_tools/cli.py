"""The command line: flags, which are generated from dataclass fields, and the commands."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from dab_detr import DABDETR, Checkpoint, InputError, load
from dab_tools import __version__
from dab_tools.data.records import Split, compute_image_keys
from dab_tools.hooks import EvaluationContext, get_hooks
from dab_tools.inference.predictor import predict
from dab_tools.training.options import (
    DATA_OPTIONS,
    DEVICE_OPTIONS,
    NON_FLAG_FIELDS,
    Command,
    Options,
    SettingValues,
)
from dab_tools.training.setup import (
    TrainingSetup,
    log_new_classes,
    prepare_training,
    read_command_checkpoint,
    read_splits,
    resolve_options,
)
from dab_tools.utils.console import exit_on_input_error, format_flag, log_message
from dab_tools.utils.device import DeviceConfig, configure_device, enable_huge_pages
from dab_tools.utils.distributed import init_distributed
from dab_tools.utils.output_directory import (
    LogRecord,
    append_log,
    check_evaluation_directory,
    lock_output_directory,
    write_dataset_report,
)

MODE_FLAGS = {"demo", "resume", "eval", "predict"}  # mutually exclusive
PATH_OPTIONS = DATA_OPTIONS | {"weights", "out"}
PREDICT_OPTIONS = DEVICE_OPTIONS | {"weights", "out", "size", "threshold"}
INFERENCE_OPTIONS = {"eval": PREDICT_OPTIONS | DATA_OPTIONS | {"split"}, "predict": PREDICT_OPTIONS}


# ---- Flags ----


def iterate_arguments(dataclass_type: type) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and `add_argument` keywords of each field of a scalar type.

    The field's name is the flag, and the string in its `Annotated` type is the help text.
    """
    hints = get_type_hints(dataclass_type, include_extras=True)
    for field in fields(dataclass_type):
        if field.name in NON_FLAG_FIELDS:
            continue
        field_type, help_text = hints[field.name], ""
        if get_origin(field_type) is Annotated:
            field_type, help_text = get_args(field_type)[:2]

        keywords: dict[str, Any] = {"help": f"{help_text} [{field.default!r}]".replace("%", "%%")}
        if field_type in (bool, bool | None):
            keywords |= {"action": argparse.BooleanOptionalAction}
        elif get_origin(field_type) is Literal:
            keywords |= {"choices": get_args(field_type), "type": type(field.default)}
        elif field_type in (int, float, str):
            keywords |= {"type": field_type}
        else:
            continue
        yield field.name, keywords


def get_flag_names(*classes: type) -> set[str]:
    return {name for each in classes for name, _ in iterate_arguments(each)}


def make_parser(usage: str | None, *classes: type) -> argparse.ArgumentParser:
    program = os.path.basename(sys.argv[0])  # a variant's script, or the installed command
    invocation = f"python {program}" if program.endswith(".py") else program
    usage = usage and usage.replace("python train.py", invocation)
    parser = argparse.ArgumentParser(usage=usage, argument_default=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"dab-detr {__version__}")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--demo", action="store_true", help="train on a generated dataset of shapes")
    modes.add_argument("--eval", action="store_true", help="evaluate --weights on a dataset")
    modes.add_argument(
        "--predict", nargs="+", metavar="PATH", help="run --weights on images or videos"
    )
    modes.add_argument("--resume", nargs=1, metavar="RUN", help="resume the run in this directory")
    for dataclass_type in classes:
        group = parser.add_argument_group(f"{dataclass_type.__name__} [default]")
        for name, keywords in iterate_arguments(dataclass_type):
            aliases = ["--data"] if name == "coco" else []
            group.add_argument(format_flag(name), *aliases, **keywords)
    return parser


def parse_command(argv: list[str] | None, usage: str | None, *classes: type) -> Command:
    """Parse `argv`, with a flag for each field of the dataclasses `classes`."""
    parser = make_parser(usage, *classes)
    cli_args = vars(parser.parse_args(argv))
    paths = cli_args.get("resume") or cli_args.get("predict") or []
    mode: Any = next((name for name in MODE_FLAGS if cli_args.pop(name, None)), "train")

    if mode == "train" and not cli_args.keys() & DATA_OPTIONS:
        parser.error("one of --demo, --coco, --predict and --resume is required")
    if mode in INFERENCE_OPTIONS:
        check_inference_flags(mode, cli_args)

    # Not every shell expands ~, and none does in --flag=~/path.
    paths = [os.path.expanduser(path) for path in paths]
    for name in PATH_OPTIONS & cli_args.keys():
        cli_args[name] = os.path.expanduser(cli_args[name])
    return Command(mode, paths, cli_args | get_absolute_data_paths(cli_args))


def check_inference_flags(mode: str, cli_args: SettingValues) -> None:
    unused = [format_flag(name) for name in cli_args if name not in INFERENCE_OPTIONS[mode]]
    if unused:
        raise InputError(f"--{mode} does not use {', '.join(unused)}.")
    if not cli_args.get("weights"):
        raise InputError(f"--{mode} requires --weights.")
    if mode == "eval" and not cli_args.keys() & DATA_OPTIONS:
        raise InputError("--eval requires --coco.")


def get_absolute_data_paths(cli_args: SettingValues) -> SettingValues:
    """Return absolute dataset paths, so that --resume works from any working directory.

    A path that exists relative to --coco stays relative, so that it moves with the dataset.
    """
    root = cli_args.get("coco")
    paths = {}
    for name in DATA_OPTIONS & cli_args.keys():
        is_inside_root = name != "coco" and root and Path(root, cli_args[name]).exists()
        if not is_inside_root and os.path.exists(cli_args[name]):
            paths[name] = os.path.abspath(cli_args[name])
    return paths


# ---- Commands ----


def run_command[S: Options](
    argv: list[str] | None,
    usage: str | None,
    model_class: type[DABDETR],
    settings_class: type[S],
    fit: Callable[[TrainingSetup[S]], LogRecord | None],
) -> LogRecord | None:
    """Run the command in `argv`. train.py supplies the recipe: `settings_class` and `fit`.

    Return the last record of log.jsonl, or None for --predict.
    """
    enable_huge_pages()
    classes = (model_class.config_class, settings_class)
    with exit_on_input_error(get_flag_names(*classes)):
        command = parse_command(argv, usage, *classes)
        checkpoint = read_command_checkpoint(command, model_class)
        options = resolve_options(command, model_class, checkpoint)
        device_config = configure_device(
            options.device, options.precision, options.workers, options.micro_batch
        )

        is_training = command.mode not in INFERENCE_OPTIONS
        prefix = "train" if is_training else command.mode
        with (
            init_distributed(device_config.device),
            lock_output_directory(options.out, prefix) as output_directory,
        ):
            options = replace(options, out=str(output_directory))
            if is_training:
                setup = prepare_training(
                    command, model_class, checkpoint, options, device_config, settings_class
                )
                return fit(setup)

            assert checkpoint, "parse_command requires --weights"
            if "size" in command.cli_args:
                checkpoint.config["size"] = command.cli_args["size"]
            model = device_config.prepare(load(checkpoint, model_class))
            if command.mode == "eval":
                return evaluate_checkpoint(model, checkpoint, options, device_config)
            predict(model, command.paths, output_directory, device_config, options.threshold)
            return None


def evaluate_checkpoint(
    model: DABDETR, checkpoint: Checkpoint, options: Options, device_config: DeviceConfig
) -> LogRecord:
    output_directory = Path(options.out)
    hooks = get_hooks(type(model))
    check_evaluation_directory(output_directory, hooks.output_files)
    _, eval_set = read_splits(options, False, model.config.white, hooks.needs_masks)
    log_new_classes(eval_set.classes, model.config.classes)

    context = EvaluationContext(
        eval_set, device_config, options.threshold, output_directory, final=True
    )
    report = hooks.score(model, context)
    overlap = count_training_images(eval_set, checkpoint)
    record = report.metrics | {"weights": options.weights, "training_image_count": overlap}
    append_log(output_directory, record)
    write_dataset_report(output_directory, eval_set.report)

    report.log_summary()
    if overlap:
        log_message(
            f"Warning: {overlap:,} of the {len(eval_set):,} evaluated images are training images "
            "of this checkpoint, so these metrics overestimate its accuracy on new images."
        )
    log_message(f"Results saved to {output_directory}")
    return record


def count_training_images(eval_set: Split, checkpoint: Checkpoint) -> int | None:
    """Count the images that the checkpoint's run trained on. None if it does not record them."""
    training_keys = checkpoint.state.get("training_images")
    if training_keys is None:
        return None
    return int(np.isin(compute_image_keys(eval_set), training_keys.numpy()).sum())
