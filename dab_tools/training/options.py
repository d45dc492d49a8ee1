"""The settings that are not part of the training recipe, and the parsed command line."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple

from dab_detr import DETECT_THRESHOLD, InputError, check_minimum

SettingValues = dict[str, Any]  # by field name

NON_FLAG_FIELDS = ("num_classes", "classes", "white")  # derived from the dataset
DATA_OPTIONS = {"coco", "train_json", "val_json", "images"}
DEVICE_OPTIONS = {"device", "precision", "workers", "micro_batch"}
# The settings that flags may change when resuming.
RESUME_OVERRIDES = DATA_OPTIONS | DEVICE_OPTIONS | {"epochs", "lr", "save_every", "compile"}


@dataclass
class Options:
    """Paths, device and evaluation. train.Settings extends this class with the recipe."""

    coco: Annotated[str, "dataset root with COCO, YOLO or Pascal VOC labels, or a data.yaml"] = ""
    train_json: Annotated[str, "COCO training annotations, if the dataset has several files"] = ""
    val_json: Annotated[str, "COCO annotations to evaluate on, if the dataset has several"] = ""
    images: Annotated[str, "image directory, if it is outside the dataset or ambiguous"] = ""
    weights: Annotated[str, "run directory, .pt file, Hub model id or transformers directory"] = ""
    out: Annotated[str, "output directory; by default a new one under runs/"] = ""
    # quick and small are not the paper: presets.py lists what they change.
    preset: Annotated[
        Literal["paper", "quick", "small"], "if omitted, quick below 10,000 images, else paper"
    ] = "paper"

    seed: Annotated[int, "seed for initialization, augmentation and shuffling"] = 0

    device: Annotated[str, "cpu, cuda or cuda:N; auto uses a GPU if one is available"] = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], "auto uses the fastest"] = "auto"
    micro_batch: Annotated[int, "images per forward pass; 0 derives it from the memory"] = 0
    workers: Annotated[int, "image loading threads; -1 means up to 8 on a GPU, else 0"] = -1
    compile: Annotated[bool | None, "torch.compile and CUDA graphs; None is automatic"] = None
    save_every: Annotated[float, "seconds between checkpoints within an epoch"] = 600.0

    split: Annotated[Literal["val", "test", "train"], "split to evaluate on"] = "val"
    threshold: Annotated[float, "minimum score to draw, count or list a box"] = DETECT_THRESHOLD

    def __post_init__(self) -> None:
        check_minimum(0, self, "seed", "micro_batch", "save_every")
        check_minimum(-1, self, "workers")
        check_fractions(self, "threshold")


class Command(NamedTuple):
    mode: Literal["train", "demo", "resume", "eval", "predict"]
    paths: list[str]  # the arguments of --resume or --predict
    cli_args: SettingValues  # only the flags that were passed explicitly


def check_fractions(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if not 0 <= value <= 1:
            raise InputError(f"`{name}` must be in [0, 1], got {value}.")


def build_dataclass[T](dataclass_type: type[T], values: SettingValues) -> T:
    """Instantiate `dataclass_type`, ignoring the entries of `values` that are not its fields."""
    names = {field.name for field in fields(dataclass_type)}  # type: ignore[arg-type]
    return dataclass_type(**{name: value for name, value in values.items() if name in names})
