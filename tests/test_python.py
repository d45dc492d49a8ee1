"""The public Python functions, and the examples in docs/python.md."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import dab_detr
import dab_quick
import train
from dab_detr import InputError, detect, load
from dab_tools import attention_maps, score_model
from dab_tools.utils.output_directory import read_log
from extras.smca import SMCA
from tests.helpers import COARSE_QUICK_CONFIG, ROOT, make_tiny_model


@pytest.fixture
def image(shapes):
    return Image.open(shapes / "val/0.png").resize((90, 60))


def test_the_documented_examples_run(finished_run, shapes, image):
    shutil.copytree(finished_run, "runs/mine")
    shutil.copytree(shapes, "data")
    image.save("photo.jpg")
    page = (ROOT / "docs/python.md").read_text("utf-8")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), namespace)

    assert Image.open("drawn.png").size == (1024, 683)
    best_ap = max(record["ap"] for record in read_log(finished_run))
    assert namespace["metrics"].ap == pytest.approx(best_ap)
    torch.testing.assert_close(namespace["selected"].by_both[-1, 0], namespace["top_map"])


def test_score_model_reproduces_the_logged_ap_without_side_effects(finished_run, shapes):
    model = load(finished_run / "last.pt").train()
    metrics = score_model(model, train.read_coco(shapes)[1])
    assert metrics.class_ap == pytest.approx(read_log(finished_run)[-1]["class_ap"])
    assert model.training and not list(Path().iterdir()) and len(repr(metrics)) < 1000


def test_score_model_rejects_a_model_with_no_class_in_common(shapes):
    with pytest.raises(InputError, match="ellipse"):
        score_model(make_tiny_model(classes=("a", "b", "c")), shapes)


@pytest.mark.parametrize("overrides", [{}, {"patterns": 2}, COARSE_QUICK_CONFIG], ids=str)
def test_attention_maps_equal_the_weights_in_the_model(overrides, image, device, monkeypatch):
    def record_weights(q, k, v, heads, mask):
        if q.shape[-1] == 2 * model.config.width:  # only Eq. 4 concatenates content and position
            identity = torch.eye(k.shape[1], device=device).repeat(1, heads)[None]
            weights = apply_attention(q, k, identity, heads, mask)[0]
            expected.append(weights.unflatten(-1, (heads, -1)).mean(1))
        return apply_attention(q, k, v, heads, mask)

    expected = []
    apply_attention = dab_detr.apply_attention
    monkeypatch.setattr(dab_detr, "apply_attention", record_weights)
    monkeypatch.setattr(dab_quick, "apply_attention", record_weights)
    model = make_tiny_model(**overrides).to(device)
    maps = attention_maps(model, image)

    assert maps.by_both.shape[-2] < maps.by_both.shape[-1]  # the image is landscape
    expected_weights = torch.stack(expected).cpu()[:, maps.queries]
    torch.testing.assert_close(maps.by_both.flatten(2), expected_weights)


@pytest.mark.parametrize("zeroed_layer, map_index", [("key_content", 1), ("query_pos_sine", 0)])
def test_with_one_term_zeroed_the_other_equals_the_attention(image, zeroed_layer, map_index):
    model = make_tiny_model()
    for parameter in getattr(model.decoder.layers[-1].cross_attn, zeroed_layer).parameters():
        torch.nn.init.zeros_(parameter)
    maps = attention_maps(model, image, [3])
    torch.testing.assert_close(maps[map_index][-1], maps.by_both[-1])
    assert maps[1 - map_index][-1].std() < 1e-6 < maps.by_both[-1].std()


def test_attention_maps_orders_queries_like_detect(image):
    model = make_tiny_model()
    outputs = []
    model.register_forward_hook(lambda *call: outputs.append(call[-1]))
    queries = attention_maps(model, image).queries
    scores = outputs[0].logits[-1, 0, queries].sigmoid().amax(dim=-1)
    torch.testing.assert_close(scores, detect(model, [image], threshold=0)[0]["scores"])


def test_attention_maps_rejects_an_out_of_range_query(image):
    with pytest.raises(InputError, match=r"in 0\.\.5, got \[6\]"):
        attention_maps(make_tiny_model(), image, [6])


def test_attention_maps_rejects_a_model_without_cross_attention(image):
    with pytest.raises(InputError, match="no CrossAttention"):
        attention_maps(make_tiny_model(SMCA, modulate=False), image)
