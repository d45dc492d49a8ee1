"""extras/benchmark.py, at a size that checks its wiring. No time is asserted."""

import re

import pytest
import torchvision
from safetensors.torch import save_file

from tests.helpers import create_hub_snapshot


def test_benchmark_reports_both_sides(shapes, monkeypatch, capsys):
    pytest.importorskip("transformers")
    pytest.importorskip("timm")
    from extras import benchmark

    snapshot = create_hub_snapshot("timm/resnet50.tv_in1k")
    resnet = torchvision.models.resnet50(zero_init_residual=True)
    save_file(resnet.state_dict(), snapshot / "model.safetensors")
    monkeypatch.setattr(benchmark, "COCO_TRAIN_IMAGES", 2)
    parts = ["train", "evaluation", "inference", "scale"]
    benchmark.main([f"--coco={shapes}", "--size=32", "--device=cpu", "--only", *parts])

    output = capsys.readouterr().out
    names = re.findall(r"^  (ours|baseline).* images/s", output, re.MULTILINE)
    assert names == ["ours", "baseline"] * 3 + ["baseline"] * 2
    assert "Evaluating 8 images" in output and "Reading 2 images" in output
