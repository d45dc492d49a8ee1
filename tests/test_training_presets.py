"""Resolution of flags, checkpoint and preset, and the table of differences from the paper."""

from dataclasses import asdict, dataclass

import pytest
from torch import nn

from dab_detr import DABDETR, Checkpoint, Config, InputError
from dab_tools.data.records import Split
from dab_tools.training.options import Command
from dab_tools.training.presets import format_paper_differences
from dab_tools.training.setup import resolve_settings
from tests.helpers import FINE_QUICK_CONFIG, TINY_CONFIG, make_record, make_tiny_model
from train import Settings


def make_split(image_count=200, box_side=200, box_count=1, image_side=1000):
    record = make_record([[0, 0, box_side, box_side]] * box_count, size=(image_side, image_side))
    return Split([record] * image_count, ["tile", "speck"])


def resolve_values(split=None, model_class=DABDETR, checkpoint=None, **cli_args):
    command = Command("train", [], cli_args | ({"weights": "source"} if checkpoint else {}))
    config, settings, messages = resolve_settings(
        command, model_class, checkpoint, split or make_split(), Settings
    )
    return asdict(config) | asdict(settings) | {"messages": "\n".join(messages)}


def make_checkpoint(is_published=False, **changes):
    config = asdict(Config(**TINY_CONFIG | changes))
    return Checkpoint(None, config, {}, (), state={} if is_published else {"version": 2})


# ---- Presets ----


def test_the_default_preset_depends_on_the_image_count():
    assert resolve_values(make_split(9_999))["preset"] == "quick"
    values = resolve_values(make_split(10_000))
    assert [values[name] for name in ("preset", "size", "epochs")] == ["paper", 800, 50]


def test_quick_trains_fewer_epochs_on_more_images():
    assert [resolve_values(make_split(count))["epochs"] for count in (100, 400, 9_999)] == [
        20,
        10,
        4,
    ]


@pytest.mark.parametrize(
    "box_side, image_side, expected", [(50, 1000, 480), (5, 640, 640), (800, 1000, 256)]
)
def test_quick_chooses_the_size_from_the_boxes_without_upsampling(box_side, image_side, expected):
    assert resolve_values(make_split(box_side=box_side, image_side=image_side))["size"] == expected


def test_automatic_choices_are_returned_as_messages_and_not_printed(capsys):
    messages = resolve_values(make_split(box_side=50))["messages"]
    assert 'size=480 (auto): the 25th-percentile box of class "tile" is 24 px' in messages
    assert capsys.readouterr().out == ""


def test_quick_adds_anchors_for_crowded_images():
    assert [resolve_values(make_split(box_count=n))["anchors"] for n in (1, 400)] == [50, 600]


def test_quick_enables_context_only_for_large_objects():
    large = make_split(box_side=600)
    assert resolve_values(large)["context"] and not resolve_values()["context"]
    for name in ("context", "imagenet", "fine"):
        assert not resolve_values(large, **{name: False})["context"]


@pytest.mark.parametrize("preset", ["quick", "small"])
@pytest.mark.parametrize("box_count", [1, 3000])
def test_one_outlier_image_changes_no_setting(preset, box_count):
    split = make_split(box_side=600)
    expected = resolve_values(split, preset=preset)
    split.records[0] = make_record([[0, 0, 3, 3]] * box_count, [1] * box_count, size=(4000, 4000))
    assert resolve_values(split, preset=preset) == expected


def test_a_small_class_in_five_images_decides_the_size():
    split = make_split(box_side=600)
    split.records[:5] = [make_record([[0, 0, 50, 50]], [1], size=(1000, 1000))] * 5
    values = resolve_values(split)
    assert values["size"] == 480 and not values["context"]


@pytest.mark.parametrize(
    "cli_args",
    [{"fine": False}, {"backbone": "detr"}, {"stages": 1}, {"proposals": False}],
    ids=str,
)
def test_quick_uses_whole_images_without_the_fine_feature_map(cli_args):
    values = resolve_values(**cli_args)
    assert values["window"] == 0 and not values["fine"]


@pytest.mark.parametrize(
    "cli_args, expected", [({}, 0.5), ({"mirror": True}, 1), ({"preset": "paper"}, 1)], ids=str
)
def test_quick_flips_for_half_of_the_epochs_unless_a_flag_overrides_it(cli_args, expected):
    assert resolve_values(**cli_args)["mirror_for"] == expected


def test_patterns_select_the_preset_with_learned_anchors():
    values = resolve_values(patterns=3, preset="quick")
    assert values["preset"] == "small" and not values["proposals"]


# ---- Variants ----


def test_a_variant_gets_proposals_only_on_request():
    class Variant(DABDETR):
        pass

    assert resolve_values(model_class=Variant)["preset"] == "small"
    assert resolve_values(model_class=Variant, proposals=True)["preset"] == "quick"
    Variant.default_preset = "quick"
    assert resolve_values(model_class=Variant)["proposals"]


@pytest.mark.parametrize("method", ["make_cross_attention", "make_decoder"])
def test_a_custom_decoder_disables_sides_unless_its_limits_allow_it(method):
    variant = type("Variant", (DABDETR,), {method: lambda *_: None})
    assert not resolve_values(model_class=variant, proposals=True)["sides"]
    with pytest.raises(InputError, match="Variant cannot build --sides"):
        resolve_values(model_class=variant, sides=True)
    variant.limits = {"sides": (True, False)}
    assert resolve_values(model_class=variant, proposals=True)["sides"]


# ---- Fine-tuning ----


def test_fine_tuning_quick_chooses_size_and_anchors_from_the_new_dataset():
    checkpoint = make_checkpoint(**FINE_QUICK_CONFIG | {"size": 256, "anchors": 500})
    split = make_split(box_side=25, box_count=40)
    values = resolve_values(split, checkpoint=checkpoint)
    assert [values[name] for name in ("size", "anchors", "width")] == [960, 60, 32]
    assert resolve_values(split, checkpoint=checkpoint, size=320)["size"] == 320


@pytest.mark.parametrize("cli_args", [{}, {"proposals": True, "fine": True}], ids=str)
def test_published_weights_keep_their_size(cli_args):
    checkpoint = make_checkpoint(is_published=True, size=800)
    assert resolve_values(checkpoint=checkpoint, **cli_args)["size"] == 800


def test_fine_tuning_rejects_another_number_of_learned_anchors():
    with pytest.raises(InputError, match="`anchors` must be 6, as in the checkpoint, got 7"):
        resolve_values(checkpoint=make_checkpoint(), anchors=7)


# ---- Differences from the paper ----


def get_table_rows(model, settings):
    rows = [line.split() for line in format_paper_differences(model, settings)[2:]]
    return {name: (value, paper_value) for name, value, paper_value in rows}


def test_the_table_lists_each_difference_with_the_papers_value():
    rows = get_table_rows(make_tiny_model(proposals=True), Settings(lr=1e-3, seed=3))
    assert rows["width"] == ("32", "256") and rows["lr"] == ("0.001", "0.0001")
    assert rows.keys() == {*TINY_CONFIG, "proposals", "lr"}


def test_the_papers_settings_give_no_table():
    lines = format_paper_differences(DABDETR(Config(num_classes=3)), Settings(seed=3))
    assert lines == ["This run uses the paper's R50 model and recipe."]


def test_the_table_names_a_variant_its_backbone_and_its_own_settings():
    @dataclass
    class VariantSettings(Settings):
        blur: float = 0

    class Variant(DABDETR):
        def make_backbone(self):
            return nn.Conv2d(3, 8, 16, 16), 8

    rows = get_table_rows(make_tiny_model(Variant), VariantSettings(blur=0.5))
    assert rows["model"] == ("Variant", "DABDETR") and rows["backbone"] == ("Conv2d", "resnet50")
    assert rows["blur"] == ("0.5", "0")
