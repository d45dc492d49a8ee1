"""One training step: accumulation, clipping, the optimizers, error recovery and CUDA graphs."""

import itertools
import math
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import train
from dab_detr import Config
from dab_tools import score_model
from dab_tools.data.shapes import draw_shapes
from dab_tools.training import muon
from dab_tools.training.cuda_graphs import GraphedModel, compute_gradients
from dab_tools.training.runner import StepRunner, should_compile
from dab_tools.utils.device import DeviceConfig
from tests.helpers import (
    COARSE_QUICK_CONFIG,
    FINE_QUICK_CONFIG,
    load_eval_batch,
    make_tiny_model,
    make_updater,
    requires_cuda,
    run_train_step,
)

CONFIGS = {"paper": {}, "coarse": COARSE_QUICK_CONFIG, "fine": FINE_QUICK_CONFIG}


def record_gradients(updater):
    """Return a list that receives the clipped gradients of each step."""
    gradients = []

    def record(*_):
        gradients.append([parameter.grad.clone() for parameter in updater.parameters])

    updater.optimizers[0].register_step_pre_hook(record)
    return gradients


@pytest.mark.parametrize("name", CONFIGS)
def test_accumulation_equals_one_batch(shapes, name, device):
    results = []
    for micro_batch in (1, 3, 4):
        torch.manual_seed(0)
        updater = make_updater(make_tiny_model(**CONFIGS[name]), device, micro_batch=micro_batch)
        gradients = record_gradients(updater)
        result = run_train_step(updater, load_eval_batch(shapes, updater.model.config, 4))
        results.append((result.losses, tree_map(updater.gradient_norm.mul, gradients)))
    torch.testing.assert_close(results[:2], [results[2]] * 2, atol=1e-4, rtol=1e-3)


def test_gradient_is_clipped_to_max_norm(shapes):
    updater = make_updater(make_tiny_model())
    gradients = record_gradients(updater)
    run_train_step(updater, load_eval_batch(shapes, updater.model.config, 2))
    assert torch.nn.utils.get_total_norm(gradients[0]).item() == pytest.approx(0.1, rel=1e-3)


def test_backbone_has_a_tenth_of_the_learning_rate(shapes, device):
    model = make_tiny_model()
    updater = make_updater(model, device)
    weights = [model.backbone.conv1.weight, model.decoder.class_head.weight]
    before = [weight.detach().clone() for weight in weights]
    run_train_step(updater, load_eval_batch(shapes, model.config, 2), 1e-2)
    # AdamW's first step changes an element by the learning rate, whatever its gradient.
    changes = [(new - old).abs().max().item() for new, old in zip(weights, before)]
    assert changes == pytest.approx([1e-3, 1e-2], rel=0.02)


def test_muon_leaves_the_class_head_to_adamw(shapes):
    model = make_tiny_model(num_classes=40)
    updater = make_updater(model, muon=True)
    run_train_step(updater, load_eval_batch(shapes, model.config, 2))
    adamw, muon_optimizer = updater.optimizers
    assert model.decoder.class_head.weight in adamw.state
    assert model.decoder.box_head[0].weight in muon_optimizer.state
    assert len(adamw.state) + len(muon_optimizer.state) == len(list(model.parameters()))


def test_muon_amplifies_small_singular_values_and_bounds_all():
    values = torch.cat([torch.tensor([1e-4]), torch.rand(63) ** 8])
    values /= values.norm()
    result = muon.orthogonalize(values.diag(), torch.float32).diag()
    assert result[0] / values[0] == pytest.approx(40.9, abs=0.1) and result.max() < 1.21


@pytest.mark.parametrize("name", CONFIGS)
def test_tiny_model_overfits(name, device):
    draw_shapes(Path("data"), 2, 1)
    data, _ = train.read_coco("data")
    changes = CONFIGS[name] | {"anchored": True, "size": 64, "classes": tuple(data.classes)}
    updater = make_updater(make_tiny_model(**changes), device, muon=True)
    runner = StepRunner(train.train_step, updater, compile=None)
    batch = load_eval_batch("data", updater.model.config, 2)
    for step in range(200):
        runner.run(batch, 3e-3 * (1 - step / 200))
    assert score_model(updater.model, data).ap50 > 95


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_non_finite_step_changes_no_weight_or_optimizer_state(shapes, precision, device):
    updater = make_updater(make_tiny_model(), device, precision, muon=True)
    updater.scaler.update(1.0)
    runner = StepRunner(train.train_step, updater, compile=None)
    batch = load_eval_batch(shapes, Config(size=16), 2)
    for _ in range(3):
        assert runner.run(batch, 1e-3).wait().is_finite

    def copy_state():
        states = [list(optimizer.state.values()) for optimizer in updater.optimizers]
        return tree_map(torch.clone, [updater.parameters, states])

    before = copy_state()
    assert not runner.run(batch._replace(num_boxes=math.nan), 1e-3).wait().is_finite
    torch.testing.assert_close(copy_state(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["paper", "fine"])
def test_only_the_solver_reads_from_the_device(shapes, name):
    reads = []

    class HostCopies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend({func.__name__} & {"cpu", "tolist"})
            return func(*args, **kwargs or {})

    class ScalarReads(TorchDispatchMode):  # this also sees backward and library code
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            dtypes = tree_map(lambda tensor: getattr(tensor, "dtype", None), args[1:2])
            is_masked = "index" in str(func) and "torch.bool" in str(dtypes)
            if is_masked or re.search("local_scalar|nonzero|masked_select|unique|equal", str(func)):
                reads.append(str(func))
            return func(*args, **kwargs or {})

    updater = make_updater(make_tiny_model(**CONFIGS[name]), micro_batch=2, muon=True)
    runner = StepRunner(train.train_step, updater, compile=None)
    batch = load_eval_batch(shapes, updater.model.config, 6)
    with HostCopies(), ScalarReads():
        runner.run(batch, 1e-4)
    assert reads == ["cpu", "tolist"] * 3  # SciPy's costs and counts, for each micro-batch


# ---- Recovery ----


def inject_error(model, error, condition):
    """Raise `error` in the backward pass of each call of `model` whose images meet `condition`."""

    def raise_error(_):
        raise error

    def add_hook(_, inputs, output):
        if condition(inputs[0]):
            output.boxes.register_hook(raise_error)

    model.register_forward_hook(add_hook)


def test_out_of_memory_halves_the_micro_batch_and_repeats_the_step(shapes, device, capsys):
    results = []
    for max_images in (8, 2):
        torch.manual_seed(0)
        updater = make_updater(make_tiny_model(), device)
        error = torch.OutOfMemoryError("CUDA out of memory")
        inject_error(updater.model, error, lambda images, limit=max_images: len(images) > limit)
        gradients = record_gradients(updater)
        runner = StepRunner(train.train_step, updater, compile=None)
        batch = load_eval_batch(shapes, updater.model.config, 7)
        results.append((runner.run(batch, 1e-4).wait().losses, gradients))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)

    runner.run(batch, 1e-4)
    assert re.findall(r"now have (\d) images", capsys.readouterr().out) == ["4", "2"]


def test_out_of_memory_with_one_image_is_raised(shapes):
    updater = make_updater(make_tiny_model())
    inject_error(updater.model, torch.OutOfMemoryError("CUDA out of memory"), lambda _: True)
    with pytest.raises(torch.OutOfMemoryError):
        run_train_step(updater, load_eval_batch(shapes, updater.model.config, 2))


def test_compiler_failure_falls_back_for_our_functions_only(shapes, monkeypatch, capsys):
    def fail(graph, inputs):
        raise OSError("no C compiler")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=fail))
    runner = StepRunner(train.train_step, make_updater(make_tiny_model()), compile=True)
    assert runner.run(load_eval_batch(shapes, Config(size=32), 2), 1e-4).wait().is_finite
    assert "Continuing without torch.compile" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="no C compiler"):
        torch.compile(lambda x: x.sin())(torch.ones(1))


# ---- CUDA graphs ----


class FakeGraph:
    """Stands in for torch.cuda.CUDAGraph, and counts the captures that are open."""

    open_count = 0

    def capture_begin(self, *_, **__):
        FakeGraph.open_count += 1

    def capture_end(self):
        FakeGraph.open_count -= 1


@pytest.mark.parametrize("failing_call", [1, 2], ids=["warm-up", "capture"])
def test_out_of_memory_ends_the_capture_drops_the_graphs_and_repeats_the_step(
    shapes, failing_call, monkeypatch, capsys
):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    for name in ("graph_pool_handle", "Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)

    results = []
    for use_graphs in (False, True):
        torch.manual_seed(0)
        updater = make_updater(make_tiny_model())
        gradients = record_gradients(updater)
        if use_graphs:
            updater.wrapped_model = GraphedModel(updater.model)
            calls = itertools.count(1)
            error = torch.OutOfMemoryError("CUDA out of memory")
            inject_error(updater.model, error, lambda _, calls=calls: next(calls) == failing_call)
        result = run_train_step(updater, load_eval_batch(shapes, updater.model.config, 4))
        results.append((result.losses, gradients))

    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert FakeGraph.open_count == 0 and updater.wrapped_model is updater.model
    assert capsys.readouterr().out.count("without CUDA graphs") == 1


FROZEN_POINTS = dict(points=True, modulate=False, fixed_xy=True, update=False)


def test_graph_gradients_skip_anchors_that_need_none():
    model = make_tiny_model(**FROZEN_POINTS)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    images = torch.randn(1, 3, 32, 32)
    output = model(images)
    gradients = compute_gradients(output, [torch.ones_like(tensor) for tensor in output], weights)

    assert not output.anchors.requires_grad
    sum(tensor.sum() for tensor in model(images)).backward()
    torch.testing.assert_close(gradients, [weight.grad for weight in weights])


@pytest.mark.parametrize(
    "changes, image_count, free_bytes, expected",
    [
        ({}, 10**6, 80e9, True),
        ({}, 10**4, 80e9, False),
        ({}, 10**6, 16e9, False),
        ({"proposals": True}, 10**6, 80e9, False),
    ],
)
def test_only_a_long_run_of_the_plain_model_compiles_by_default(
    changes, image_count, free_bytes, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, 80e9))
    updater = make_updater(make_tiny_model(**changes))
    assert not should_compile(updater, image_count)
    updater.device_config = DeviceConfig("cuda:0")
    assert should_compile(updater, image_count) == expected


@requires_cuda
@pytest.mark.parametrize("changes", [{}, FROZEN_POINTS], ids=["paper", "frozen points"])
def test_graphed_losses_follow_eager_losses_for_100_steps(shapes, changes):
    batches = [load_eval_batch(shapes, Config(size=s), n) for s, n in [(48, 4), (160, 3), (48, 5)]]
    results = []
    for use_graphs in (False, True):
        torch.manual_seed(0)
        updater = make_updater(make_tiny_model(**changes), "cuda", micro_batch=2)
        if use_graphs:
            updater.wrapped_model = GraphedModel(updater.model)
        steps = [run_train_step(updater, batches[step % 3]) for step in range(100)]
        results.append(torch.tensor([sum(step.losses.values()) for step in steps]))

    expected, losses = results
    assert len(updater.wrapped_model.passes) == 4
    torch.testing.assert_close(losses[:12], expected[:12], rtol=0.01, atol=0)
    assert ((losses - expected).abs() / expected).mean() < 0.03
