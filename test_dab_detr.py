"""The model's tests, written to be read beside dab_detr.py. Each checks one behavior.

They need no other file and no network, and also run on CUDA if it is available. All other tests
are in tests/.
"""

import ast
import itertools
import math
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import generalized_box_iou
from torchvision.tv_tensors import BoundingBoxes

import dab_detr
from dab_detr import (
    DABDETR,
    Config,
    InputError,
    Output,
    collate_fn,
    detect,
    hungarian_match,
    modulate,
    normalise,
    postprocess,
    set_loss,
    sine_encoding,
    xyxy,
)

LINE = torch.linspace(0, 1, 101)  # 0.00, 0.01, ... 1.00
TINY_CONFIG = dict(
    num_classes=3, size=48, backbone="resnet18", stages=2, width=32, heads=2, anchors=6
)
TINY_CONFIG |= dict(feedforward=32, encoder_layers=1, decoder_layers=2)
VARIANTS = [
    {},
    dict(points=True, modulate=False),
    dict(points=True, modulate=False, update=False, patterns=3, anchored=True),
    dict(update=False),
    dict(modulate=False),
    dict(patterns=2),
    dict(fixed_xy=True),
    dict(anchored=True, iou_aware=True, temperature=10000.0),
    dict(decoder_layers=1, width=36, heads=3),
    dict(backbone="resnet34", stages=3),
    dict(backbone="resnet50", stages=4, dc5=True),
]


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu"] + ["cuda"] * torch.cuda.is_available())
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def make_tiny_model(**changes):
    """A small model whose box head moves boxes, as a trained one does."""
    model = DABDETR(Config(**TINY_CONFIG | changes))
    torch.nn.init.normal_(model.decoder.box_head[-1].weight, std=0.1)
    return model


def make_random_boxes(*shape):
    centers = 0.25 + 0.5 * torch.rand(*shape, 2)
    sizes = 0.05 + 0.4 * torch.rand(*shape, 2)
    return torch.cat([centers, sizes], dim=-1)


def make_random_targets(counts, device="cpu"):
    return [
        {
            "labels": torch.randint(3, (count,)).to(device),
            "boxes": make_random_boxes(count).to(device),
        }
        for count in counts
    ]


def make_random_output(layers, images, queries, device="cpu"):
    logits = torch.randn(layers, images, queries, 3)
    return Output(logits.to(device), make_random_boxes(layers, images, queries).to(device), None)


# ---- Eq. 8: the position encoding ----


def test_equation_8_is_sines_and_cosines_of_decreasing_frequency():
    # With D = 8, a coordinate gets 4 numbers: two frequencies, 1 and 1 / sqrt(T).
    y, x = 0.1, 0.35
    encoding = sine_encoding(torch.tensor([y, x]), width=8, temperature=25)

    expected = []
    for coordinate in (y, x):
        for angle in (2 * math.pi * coordinate, 2 * math.pi * coordinate / 5):
            expected += [math.sin(angle), math.cos(angle)]
    assert encoding.tolist() == pytest.approx(expected, abs=1e-6)


def test_encoding_similarity_peaks_at_equal_positions_and_narrows_at_low_temperature():
    def compute_similarity(temperature):  # of columns position on a line to the position 0.3
        encodings = sine_encoding(LINE[:, None], 256, temperature)
        return encodings @ encodings[30]

    sharp, broad = compute_similarity(20), compute_similarity(10000)
    assert sharp.argmax() == broad.argmax() == 30
    assert sharp[30] - sharp[50] > 2 * (broad[30] - broad[50])  # Fig. 7


# ---- Eq. 6: an anchor's size modulates its attention ----


def test_equation_6_scales_the_x_half_by_w_and_the_y_half_by_h():
    center = torch.ones(4)  # PE(y) and then PE(x), two numbers columns
    size = torch.tensor([0.8, 0.1])  # w, h
    reference = torch.tensor([0.4, 0.3])  # w_ref, h_ref
    assert modulate(center, size, reference).tolist() == pytest.approx([3, 3, 0.5, 0.5])


def test_attention_spreads_along_the_longer_side_of_the_anchor():
    model = make_tiny_model(
        width=128, heads=4, anchored=True
    )  # whose two encodings peak at the anchor
    cells = sine_encoding(torch.cartesian_prod(LINE, LINE), 128, model.config.temperature)

    def compute_variances(w, h):  # the variance of the positional attention along x and along y
        anchor = torch.tensor([[[0.5, 0.5, w, h]]])
        positional_query = model.decoder.locate(anchor, content=torch.zeros(1, 1, 128), first=True)
        attention = (
            (cells @ positional_query.centre[0, 0] / 4).softmax(dim=0).view(101, 101)
        )  # (y, x)
        return attention.sum(dim=0) @ (LINE - 0.5) ** 2, attention.sum(dim=1) @ (LINE - 0.5) ** 2

    along_x, along_y = compute_variances(w=0.8, h=0.2)
    assert along_x > 3 * along_y  # Fig. 6
    along_x, along_y = compute_variances(w=0.2, h=0.8)
    assert along_y > 3 * along_x


# ---- Eq. 4, and the anchor update ----


def test_concatenated_score_is_content_score_plus_position_score():
    model = make_tiny_model(heads=1)
    memory = model.encode(torch.randn(1, 3, 32, 48), None)
    content = torch.randn(1, 6, 32)
    positional_query = model.decoder.locate(model.queries(1)[1], content, first=False)
    attention = model.decoder.layers[1].cross_attn

    q, k = attention.queries_and_keys(content, positional_query, memory)
    content_score = attention.query_content(content) @ attention.key_content(memory.tokens).mT
    position_score = (
        attention.query_pos_sine(positional_query.centre) @ attention.key_pos(memory.position).mT
    )
    torch.testing.assert_close(q @ k.mT, content_score + position_score, atol=1e-4, rtol=1e-4)


def test_box_starts_as_its_anchor_and_the_box_head_moves_it():
    images = torch.randn(1, 3, 48, 48)
    output = DABDETR(Config(**TINY_CONFIG))(images)
    torch.testing.assert_close(output.boxes[-1], output.anchors[0])

    first, second = make_tiny_model()(images).anchors
    assert (first - second).abs().max() > 0.01


def test_box_head_gets_no_gradient_through_later_attention():
    """Anchors are detached, so a later layer's box depends on the box head, but not its logits."""
    model = make_tiny_model()
    output = model(torch.randn(1, 3, 48, 48))
    box_head = model.decoder.box_head[-1].weight

    def compute_gradient(result):
        return torch.autograd.grad(
            result.sum(), box_head, retain_graph=True, materialize_grads=True
        )

    assert not compute_gradient(output.logits[1])[0].any()
    assert compute_gradient(output.anchors[1])[0].any()


# ---- The whole model ----


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_every_layer_predicts_and_every_parameter_gets_a_gradient(changes, device):
    model = make_tiny_model(**changes).to(device)
    config = model.config
    output = model(torch.randn(2, 3, 40, 56, device=device))

    layers_images_queries = (config.decoder_layers, 2, 6 * max(config.patterns, 1))
    assert output.logits.shape == (*layers_images_queries, 3)
    assert output.boxes.shape == output.anchors.shape == (*layers_images_queries, 4)
    anchors_move = config.update and config.decoder_layers > 1
    assert torch.equal(output.anchors[0], output.anchors[-1]) != anchors_move

    sum(model.loss(output, make_random_targets([2, 0], device)).values()).backward()
    assert not [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]


def test_default_config_has_the_papers_parameter_count_and_initialization():
    model = DABDETR(Config())
    assert sum(p.numel() for p in model.parameters()) == 43_671_517

    for name, weight in model.named_parameters():
        if name.startswith(("encoder", "decoder")) and weight.ndim == 2:
            rows, columns = weight.shape
            bound = (6 / (rows + columns)) ** 0.5  # Xavier's
            if re.search(r"self_attn\.[qkv]\.", name):
                bound = (6 / (768 + 256)) ** 0.5
            elif "class_head" in name or "box_head" in name:
                bound = 0 if rows == 4 else columns**-0.5
            assert weight.abs().max().item() == pytest.approx(bound, rel=0.02), name

    anchors = torch.cat([model.centres, model.sizes]).detach()
    assert abs(anchors.mean()) < 0.1 and abs(anchors.std() - 1) < 0.1
    assert torch.allclose(model.decoder.class_head.bias.sigmoid(), torch.tensor(0.01))


def test_random_weights_are_never_frozen():
    assert all(parameter.requires_grad for parameter in make_tiny_model(imagenet=True).parameters())


def test_padding_does_not_change_the_output(device):
    model = make_tiny_model().to(device)
    model.backbone = torch.nn.Identity()  # so that the encoder gets this feature map
    feature_map = torch.randn(1, 128, 6, 8, device=device)
    valid = torch.zeros(1, 48, 64, dtype=torch.bool, device=device)
    valid[:, :32, :40] = True  # 4 x 5 cells

    padded = model(feature_map, valid)
    unpadded = model(feature_map[..., :4, :5])
    torch.testing.assert_close(tuple(padded), tuple(unpadded), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [{"points": True}, {"heads": 5}, {"dc5": True}, {"size": 0}, {"temperature": math.nan}],
)
def test_invalid_config_is_rejected_by_field_name(changes):
    with pytest.raises(InputError, match="`"):
        make_tiny_model(**changes)


@pytest.mark.parametrize("name", ["proposals", "sides", "one_to_many"])
def test_extensions_require_quick(name):
    with pytest.raises(InputError, match="Quick"):
        make_tiny_model(**{name: True})


# ---- Matching ----


def make_boxes(*xs):
    return torch.tensor([[x, 0.5, 0.1, 0.1] for x in xs])


def test_matcher_finds_the_optimum_where_greedy_matching_fails():
    # The closest pair is query 0 and box 1. Taking it would leave query 1 with the distant box 0.
    #     box 0   query 0  box 1    query 1
    #     0.30     0.40    0.45      0.55
    queries = make_boxes(0.40, 0.55)
    target = {"labels": torch.tensor([0, 0]), "boxes": make_boxes(0.30, 0.45)}
    output = Output(torch.zeros(1, 1, 2, 1), queries[None, None], None)

    match = hungarian_match(output, [target])
    assert list(zip(match.query.tolist(), match.box.tolist())) == [(0, 0), (1, 1)]


@pytest.mark.parametrize("seed", range(5))
def test_matcher_equals_exhaustive_search(seed, device):
    torch.manual_seed(seed)
    output = make_random_output(layers=2, images=4, queries=4, device=device)
    targets = make_random_targets([2, 0, 4, 6], device)  # including 0, and more than Q
    match = hungarian_match(output, targets)

    for layer, (image, target) in itertools.product(range(2), enumerate(targets)):
        boxes = output.boxes[layer, image]
        p = output.logits[layer, image].sigmoid()[:, target["labels"]]
        focal = 0.25 * (1 - p) ** 2 * -p.log() - 0.75 * p**2 * -(1 - p).log()
        l1 = torch.cdist(boxes, target["boxes"], p=1)
        giou = generalized_box_iou(xyxy(boxes), xyxy(target["boxes"]))
        cost = (2 * focal + 5 * l1 - 2 * giou).cpu().numpy()  # App. A

        wide = cost.T if len(target["boxes"]) < 4 else cost
        assignments = itertools.permutations(range(wide.shape[1]), len(wide))
        min_cost = min(wide[range(len(wide)), list(columns)].sum() for columns in assignments)

        selected = (match.layer == layer) & (match.image == image)
        queries, matched = match.query[selected].tolist(), match.box[selected].tolist()
        assert len(set(queries)) == len(set(matched)) == len(wide)
        assert cost[queries, matched].sum() == pytest.approx(min_cost, abs=1e-4)


# ---- The loss ----


def test_loss_equals_a_manual_calculation(device):
    # Two equal layers, two queries at p = 1/2. The first covers the middle half of the target.
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.4], [0.1, 0.1, 0.1, 0.1]], device=device)
    output = Output(torch.zeros(2, 1, 2, 1, device=device), boxes.expand(2, 1, 2, 4), None)
    target = {"labels": torch.tensor([0]).to(device), "boxes": boxes.new([[0.5, 0.5, 0.4, 0.4]])}

    losses = {name: loss.item() for name, loss in set_loss(output, [target]).items()}
    focal = (0.25 + 0.75) * 0.5**2 * math.log(2)  # one positive and one negative
    assert losses == pytest.approx({"class": 2 * focal, "l1": 2 * 5 * 0.2, "giou": 2 * 2 * 0.5})

    empty = set_loss(output, make_random_targets([0], device))
    assert [loss.item() for loss in empty.values()] == pytest.approx([3 * focal, 0, 0])


def test_iou_aware_score_is_trained_toward_the_iou():
    target = {"labels": torch.tensor([0]), "boxes": torch.tensor([[0.5, 0.5, 0.4, 0.4]])}
    half_box = torch.tensor([0.5, 0.5, 0.2, 0.4]).view(1, 1, 1, 4)
    model = make_tiny_model(iou_aware=True)

    def compute_descent(score):
        logits = torch.full((1, 1, 1, 1), score).logit().requires_grad_()
        model.loss(Output(logits, half_box, None), [target])["class"].backward()
        return -logits.grad.item()

    assert compute_descent(0.3) > 0 > compute_descent(0.7)
    assert compute_descent(0.5) == pytest.approx(0, abs=1e-6)


def test_loss_is_invariant_to_target_order(device):
    output = make_random_output(layers=3, images=2, queries=8, device=device)
    targets = make_random_targets([5, 3], device)
    reversed_targets = [{key: value.flip(0) for key, value in target.items()} for target in targets]
    torch.testing.assert_close(set_loss(output, targets), set_loss(output, reversed_targets))


# ---- Input validation ----


@pytest.mark.parametrize(
    "change, message",
    [
        ({"boxes": torch.tensor([[40.0, 30, 20, 20]])}, "got pixels"),
        ({"boxes": BoundingBoxes([0.1, 0.1, 0.5, 0.5], format="XYXY", canvas_size=(1, 1))}, "XYXY"),
        ({"labels": torch.tensor([-1])}, "in 0..2, got -1"),
        ({"labels": torch.tensor([3])}, "in 0..2, got 3"),
        ({"labels": torch.tensor([0, 1])}, r"boxes of \(N, 4\)"),
    ],
)
def test_invalid_targets_are_rejected(change, message):
    [target] = make_random_targets([1])
    with pytest.raises(InputError, match=message):
        set_loss(make_random_output(layers=1, images=1, queries=3), [target | change])


def test_logits_without_the_layer_axis_are_rejected():
    logits, boxes, _ = make_random_output(layers=1, images=1, queries=3)
    with pytest.raises(InputError, match="layers"):
        set_loss(Output(logits[0], boxes[0], None), make_random_targets([1]))


def test_inverted_mask_and_misplaced_targets_are_rejected(device):
    model = make_tiny_model().to(device)
    images = torch.randn(1, 3, 32, 32, device=device)
    with pytest.raises(InputError, match="inverse"):
        model(images, valid=torch.zeros(1, 32, 32, dtype=torch.bool, device=device))
    with pytest.raises(InputError, match=r"model\(images, valid, targets\)"):
        model(images, make_random_targets([1]))


def test_class_names_set_the_class_count():
    assert Config(classes=("a", "b")).num_classes == 2
    with pytest.raises(InputError, match="2 names"):
        Config(num_classes=3, classes=("a", "b"))


def test_part_1_builds_and_trains_the_model_alone(tmp_path):
    part_1, _ = Path(dab_detr.__file__).read_text().split("# Part 2: ")
    (tmp_path / "part_1.py").write_text(part_1)
    module = SimpleNamespace(**runpy.run_path(str(tmp_path / "part_1.py")))
    model = module.DABDETR(module.Config(**TINY_CONFIG))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    images, targets = torch.randn(1, 3, 32, 32), make_random_targets([2])

    losses = []
    for _ in range(20):
        losses.append(sum(model.loss(model(images), targets).values()))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    part_2_names = vars(dab_detr).keys() - vars(module).keys()
    used_names = {node.id for node in ast.walk(ast.parse(part_1)) if isinstance(node, ast.Name)}
    assert "detect" in part_2_names and not part_2_names & used_names


# ---- Preprocessing and detections ----


def test_collate_fn_pads_images_and_normalizes_boxes_of_any_format():
    boxes = BoundingBoxes([[10, 4, 20, 8]], format="XYWH", canvas_size=(16, 40))
    annotated = Image.new("RGB", (40, 16), "white"), {"boxes": boxes, "labels": torch.tensor([2])}
    unannotated = torch.full((3, 33, 8), 0.25), {"image_id": 7}
    images, valid, targets = collate_fn([annotated, unannotated])

    assert images.shape == (2, 3, 64, 64) and valid.sum(dim=(1, 2)).tolist() == [16 * 40, 33 * 8]
    assert images[:, 0, 0, 0].tolist() == pytest.approx([(1 - 0.485) / 0.229, 0.25])
    assert torch.equal(images[:, 0] != 0, valid)
    assert targets[0]["boxes"].tolist() == [[0.5, 0.5, 0.5, 0.5]]
    assert targets[1]["boxes"].shape == (0, 4)
    with pytest.raises(InputError, match="BoundingBoxes"):
        collate_fn([(annotated[0], {"boxes": torch.ones(1, 4), "labels": torch.tensor([2])})])


def test_normalise_maps_imagenet_mean_to_0_and_one_deviation_to_1():
    colors = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.714, 0.680, 0.631]])
    normalized = normalise(colors.view(2, 3, 1, 1))
    assert normalized.flatten().tolist() == pytest.approx([0, 0, 0, 1, 1, 1], abs=1e-5)


def test_postprocess_returns_the_last_layers_boxes_in_pixels():
    logits = torch.zeros(2, 1, 2, 3)
    boxes = torch.zeros(2, 1, 2, 4)
    logits[1, 0, 1, 2] = 5  # the last layer's second query predicts class 2
    boxes[1, 0, 1] = torch.tensor([0.5, 0.25, 0.2, 0.1])

    [result] = postprocess(Output(logits, boxes, None), torch.tensor([[100, 200]]))
    assert result["labels"][0] == 2 and len(result["scores"]) == 6
    assert result["boxes"][0].tolist() == pytest.approx([80, 20, 120, 30])


@pytest.mark.parametrize("queries, expected_count", [(200, 300), (500, 500)])
def test_postprocess_keeps_300_pairs_or_one_for_each_query(queries, expected_count):
    [result] = postprocess(make_random_output(layers=1, images=1, queries=queries), [(10, 10)])
    assert len(result["scores"]) == expected_count


def test_detect_returns_clipped_boxes_in_each_images_pixels(device):
    model = make_tiny_model(anchors=1, num_classes=1, update=False).to(device)
    torch.nn.init.zeros_(model.decoder.box_head[-1].weight)
    model.centres.data[:] = torch.tensor([0.9, 0.5]).logit()  # it crosses the right edge
    model.sizes.data[:] = torch.tensor([0.4, 0.2]).logit()
    images = [Image.new("RGB", (200, 100)), Image.new("L", (50, 80)), Image.new("RGB", (20, 10))]

    boxes = torch.cat([result["boxes"] for result in detect(model, images, threshold=0)])
    expected = [[140.0, 40, 200, 60], [35, 32, 50, 48], [14, 4, 20, 6]]
    torch.testing.assert_close(boxes, torch.tensor(expected))
    assert [len(result["boxes"]) for result in detect(model, images, threshold=0.9)] == [0, 0, 0]
    assert model.training


def test_detect_accepts_images_paths_and_arrays_only(tmp_path):
    model = make_tiny_model()
    array = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    image = Image.fromarray(array)
    path = tmp_path / "image.png"
    image.save(path)

    first, *others = detect(model, [image, array, path, str(path)], threshold=0, batch_size=1)
    torch.testing.assert_close(others, [first] * 3)
    for single in (image, array, path):
        with pytest.raises(InputError, match="list of images"):
            detect(model, single)
    with pytest.raises(InputError, match="uint8"):
        detect(model, [array / 255])


def test_detect_buffers_a_bounded_number_of_images():
    model = make_tiny_model()
    processed = []
    model.register_forward_hook(lambda _, inputs, __: processed.extend(inputs[0]))

    def generate_images():
        for index in range(100):
            assert index - len(processed) <= 32
            yield Image.new("RGB", (20, 20))

    assert len(detect(model, generate_images())) == 100
