"""Devices and precision, as far as they can be tested with or without a GPU."""

import os
import re
import shutil

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel

from dab_detr import DABDETR, Config, InputError
from dab_quick import Quick
from dab_tools.data.prefetch import prefetch
from dab_tools.training import presets
from dab_tools.training.options import build_dataclass
from dab_tools.utils.device import DeviceConfig, configure_device, count_available_cores
from tests.helpers import (
    COARSE_QUICK_CONFIG,
    FINE_QUICK_CONFIG,
    TINY_FLAGS,
    VARIANTS,
    get_cli_error,
    make_tiny_model,
)

DETR_PRESET = presets.QUICK | presets.COARSE | presets.DETR_BACKBONE | {"backbone": "detr"}


def trace_model(model, device, autocast):
    """Return the model's output for fake tensors, which have a device and dtype but no data."""
    model.validate_inputs = False
    tensors = dict(model.requires_grad_(False).named_parameters()) | dict(model.named_buffers())
    with FakeTensorMode(shape_env=ShapeEnv()), autocast():
        state = {name: torch.empty(tensor.shape, device=device) for name, tensor in tensors.items()}
        images = torch.empty(2, 3, 160, 192, device=device)
        valid = torch.ones(2, 160, 192, dtype=torch.bool, device=device)
        return torch.func.functional_call(model, state, (images, valid))


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_no_tensor_is_created_on_the_wrong_device(changes):
    device = "cuda" if torch.version.cuda else "meta"
    output = trace_model(make_tiny_model(**changes), device, torch.no_grad)
    assert {tensor.device.type for tensor in output} == {device}


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch, but no GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "preset",
    [{}, presets.QUICK, presets.QUICK | {"context": True}, DETR_PRESET, presets.SMALL],
    ids=["paper", "quick", "quick with context", "quick on DETR", "small"],
)
def test_each_preset_runs_under_cuda_autocast(preset, dtype):
    def autocast():
        context = torch.autocast("cpu", dtype)  # without a GPU, "cuda" would switch itself off
        context.device = "cuda"
        return context

    model = Quick(build_dataclass(Config, preset))
    dtypes = []
    model.encoder.input_projection.register_forward_hook(
        lambda _, __, output: dtypes.append(output.dtype)
    )
    output = trace_model(model, "cuda", autocast)
    assert dtypes == [dtype]
    assert {tensor.dtype for tensor in output} == {torch.float32}


@pytest.mark.parametrize("changes", [{}, COARSE_QUICK_CONFIG, FINE_QUICK_CONFIG], ids=str)
def test_boxes_and_scores_stay_in_fp32(changes, device):
    with torch.autocast(device, torch.bfloat16):
        output = make_tiny_model(**changes).to(device)(torch.randn(1, 3, 40, 40, device=device))
    assert all(t.dtype == torch.float32 and (t != t.bfloat16()).any() for t in output)


def test_thin_anchor_does_not_overflow_fp16(device):
    model = make_tiny_model(anchored=True).to(device)
    model.sizes.data[0, 0] = torch.tensor(1e-6).logit()
    with torch.autocast(device, torch.float16):
        output = model(torch.randn(1, 3, 40, 40, device=device))
    assert all(tensor.isfinite().all() for tensor in output)


def test_masked_attention_with_wide_keys_uses_a_fused_kernel(device):
    model = make_tiny_model(width=256, heads=8).to(device)
    valid = torch.ones(2, 40, 56, device=device).bool()
    valid[0, :, 30:] = False
    fused = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    with fused, configure_device(device).autocast():  # without one, this raises
        model(torch.randn(2, 3, 40, 56, device=device), valid).logits.sum().backward()
    assert model.encoder.input_projection.weight.grad.isfinite().all()


def test_one_compiled_graph_serves_every_shape():
    graphs = []
    model = make_tiny_model()
    names = list(model.state_dict())
    model.compile(backend=lambda g, _: graphs.append(g) or g, dynamic=True, fullgraph=True)
    for shape in [(2, 64, 96), (2, 96, 128), (4, 160, 96)]:
        model(torch.randn(shape[0], 3, *shape[1:]), torch.ones(shape, dtype=torch.bool))
    assert len(graphs) == 1 and list(model.state_dict()) == names


def test_compiled_model_returns_its_proposals():
    model = make_tiny_model(**COARSE_QUICK_CONFIG)
    images = torch.randn(2, 3, 48, 48)
    expected = model(images).proposals
    model.compile(backend="eager", dynamic=True)
    torch.testing.assert_close(model(images).proposals, expected)


def test_unusable_gpu_is_an_error_unless_the_cpu_is_requested(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert re.search("--device cpu.*pip install", get_cli_error("--demo"))
    assert configure_device("cpu").device == "cpu"
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert configure_device().device == "cpu"


def test_gpu_without_kernels_gets_the_install_command(monkeypatch):
    def raise_no_kernel(device):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", raise_no_kernel)
    with pytest.raises(InputError, match="no kernel image.*pip install"):
        configure_device()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux's affinity")
def test_core_count_follows_the_affinity_mask(request):
    allowed = os.sched_getaffinity(0)
    request.addfinalizer(lambda: os.sched_setaffinity(0, allowed))
    os.sched_setaffinity(0, [min(allowed)])
    assert count_available_cores() == 1


def test_prefetch_keeps_the_order_and_bounds_its_lookahead():
    started = []
    results = prefetch(lambda job: started.append(job) or job, range(50), DeviceConfig(workers=3))
    assert next(results) == 0 and len(started) <= 4
    assert list(results) == list(range(1, 50))


def test_out_of_memory_error_names_the_flags_to_reduce(shapes, monkeypatch):
    monkeypatch.setattr(DABDETR, "encode", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "--micro-batch" in get_cli_error(*TINY_FLAGS, "--coco", shapes, "--preset=paper")


def test_micro_batch_is_derived_from_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5e9, 80e9))
    assert DeviceConfig("cuda:0", "bf16").estimate_max_pixels(Config()) == 4e6
    assert DeviceConfig("cuda:0", "fp32").estimate_max_pixels(Config(dc5=True)) == 1e6
