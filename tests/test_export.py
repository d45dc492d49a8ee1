"""The examples in docs/export.md run unmodified and match `detect`."""

import re
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from dab_detr import Config, detect, save
from dab_tools.training import presets
from tests.helpers import ROOT, TINY_CONFIG, make_tiny_model

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.S)
WRAPPER, PROCESSING, TORCH_EXPORT, WRITE_ONNX, RUN_ONNX = EXAMPLES


def get_model_options(preset):
    """Return the Config fields of `preset` that TINY_CONFIG does not set."""
    names = Config.__dataclass_fields__.keys() - TINY_CONFIG.keys()
    return {name: value for name, value in preset.items() if name in names}


@pytest.fixture(
    params=[{}, presets.QUICK, presets.QUICK | presets.COARSE], ids=["paper", "quick", "coarse"]
)
def model(request, shapes):
    Image.open(shapes / "val/0.png").resize((640, 480)).save("photo.jpg")
    model = make_tiny_model(**get_model_options(request.param))
    for name, parameter in model.named_parameters():
        if "class_head" in name:  # separate the scores, so that some exceed the threshold
            torch.nn.init.normal_(parameter, std=0.3)
    model.decoder.class_head.bias.data -= 4 * model.config.proposals
    save(model, "runs/mine/best.pt")
    return model


def assert_matches_detect(model, *blocks):
    namespace = {}
    exec("\n".join([WRAPPER, PROCESSING, *blocks]), namespace)
    actual = {key: torch.tensor(value) for key, value in namespace["detections"].items()}
    [expected] = detect(model, ["photo.jpg"])
    assert actual["labels"].tolist() == expected["labels"].tolist() != []
    # Pillow and torch round a resized pixel differently.
    torch.testing.assert_close(actual["scores"], expected["scores"], atol=0.005, rtol=0)
    torch.testing.assert_close(actual["boxes"].float(), expected["boxes"], atol=1, rtol=0)


def test_an_exported_program_matches_detect(model):
    assert_matches_detect(model, TORCH_EXPORT)


def test_an_onnx_file_matches_detect(model, monkeypatch):
    pytest.importorskip("onnxscript")
    if not find_spec("onnxruntime"):  # the reference evaluator has the same interface
        from onnx.reference import ReferenceEvaluator

        fake_module = SimpleNamespace(InferenceSession=ReferenceEvaluator)
        monkeypatch.setitem(sys.modules, "onnxruntime", fake_module)
    assert_matches_detect(model, WRITE_ONNX, RUN_ONNX)
