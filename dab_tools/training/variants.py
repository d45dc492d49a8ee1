"""Properties of a model class that training depends on. The class may be a user's variant."""

from dataclasses import replace

import torch

from dab_detr import DABDETR, InputError
from dab_quick import Quick
from dab_tools.training.options import SettingValues
from dab_tools.utils.console import format_flag_value

BUILT_IN_CLASSES = (DABDETR, Quick)  # their architecture is determined by Config alone


def get_limits(model_class: type[DABDETR]) -> dict[str, tuple]:
    """Return `limits`, in which a custom decoder or cross-attention excludes `sides` by default."""
    overrides = {
        name for base in model_class.__mro__ if base not in BUILT_IN_CLASSES for name in vars(base)
    }
    if overrides & {"make_cross_attention", "make_decoder"}:
        return {"sides": (False,)} | model_class.limits
    return model_class.limits


def apply_limits(
    values: SettingValues, cli_args: SettingValues, model_class: type[DABDETR]
) -> SettingValues:
    """Return replacements for the `values` that `model_class` does not support.

    Raise InputError if an unsupported value was passed explicitly, in `cli_args`.
    """
    replacements = {}
    for name, supported in get_limits(model_class).items():
        if name in cli_args and cli_args[name] not in supported:
            requested = format_flag_value(name, cli_args[name])
            alternatives = " or ".join(format_flag_value(name, value) for value in supported)
            raise InputError(
                f"{model_class.__name__} cannot build {requested}, only {alternatives}."
            )
        if values.get(name, getattr(model_class.config_class, name)) not in supported:
            replacements[name] = supported[0]
    return replacements


def get_per_class_tensor_names(model: DABDETR) -> set[str]:
    """Return the state_dict keys whose first dimension grows with `num_classes`."""
    config = model.config
    classes = (*config.classes, "") if config.classes else ()
    larger_config = replace(config, num_classes=config.num_classes + 1, classes=classes)
    with torch.random.fork_rng(devices=[]):
        larger_state = type(model)(larger_config).state_dict()
    return {
        name
        for name, tensor in model.state_dict().items()
        if tensor.shape[:1] == (config.num_classes,) and len(larger_state[name]) > len(tensor)
    }
