"""Config.anchored, and dab_quick.py: sides, proposals, RoI features and the one-to-many loss."""

import pickle

import pytest
import torch

import dab_detr
import dab_quick
from dab_detr import Config, Output, pad_targets, sine_encoding, xyxy
from dab_quick import Proposals, get_cell_centers
from tests.helpers import (
    COARSE_QUICK_CONFIG,
    FINE_QUICK_CONFIG,
    make_random_targets,
    make_tiny_model,
)


def get_first_layer_queries_and_keys(model, images):
    """The first layer's cross-attention queries and keys, by head, and its anchors."""
    memory = model.encode(images, None)
    content, anchors = model.queries(1)
    positional_query = model.decoder.locate(anchors, content, first=True)
    q, k = model.decoder.layers[0].cross_attn.queries_and_keys(content, positional_query, memory)
    heads = model.config.heads
    return dab_detr.split_heads(q, heads)[0], dab_detr.split_heads(k, heads)[0], anchors[0]


def test_anchored_attention_peaks_at_the_anchor_at_initialization():
    def compute_peak_error(anchored):
        model = make_tiny_model(width=128, heads=4, anchors=50, anchored=anchored)
        q, k, anchors = get_first_layer_queries_and_keys(model, torch.randn(1, 3, 128, 128) / 10)
        peak = (q @ k.mT).sum(0).argmax(-1)
        return ((torch.stack([peak % 16, peak // 16], -1) + 1) / 16 - anchors[:, :2]).abs().mean()

    assert compute_peak_error(True) < 0.04 and compute_peak_error(False) > 0.15


def test_anchored_attention_is_initially_equal_with_and_without_modulation():
    def get_position_halves(modulate):
        model = make_tiny_model(anchored=True, modulate=modulate)
        model.centres.data = torch.linspace(-2, 2, 12).view(6, 2)
        q, k, _ = get_first_layer_queries_and_keys(model, torch.randn(1, 3, 48, 48))
        return q.chunk(2, dim=-1)[1], k.chunk(2, dim=-1)[1]

    torch.testing.assert_close(get_position_halves(False), get_position_halves(True))


def test_shifting_an_encoding_equals_encoding_the_shifted_point():
    a, b = torch.rand(2, 5, 2)
    shifted = dab_quick.shift_encoding(sine_encoding(a, 32, 20), sine_encoding(b, 32, 20))
    torch.testing.assert_close(shifted, sine_encoding(a + b, 32, 20), atol=1e-5, rtol=0)


def test_each_side_head_attends_just_inside_its_side():
    model = make_tiny_model(width=128, heads=4, anchors=1, anchored=True, sides=True)
    model.centres.data[:] = torch.tensor([0.5, 0.4]).logit()
    model.sizes.data[:] = torch.tensor([0.75, 0.5]).logit()
    q, k, _ = get_first_layer_queries_and_keys(model, torch.zeros(1, 3, 200, 200))

    peaks = (q.chunk(2, dim=-1)[1] @ k.chunk(2, dim=-1)[1].mT).argmax(-1).flatten()
    cells = get_cell_centers(torch.ones(1, 25, 25, dtype=torch.bool))[0]
    expected = torch.tensor([[0.2, 0.4], [0.8, 0.4], [0.5, 0.2], [0.5, 0.6]])
    torch.testing.assert_close(cells[peaks], expected, atol=0.021, rtol=0)


def test_topk_pads_with_the_lowest_suppressed_proposals():
    first, copy, other = [0, 0, 0.4, 0.4], [0, 0, 0.41, 0.4], [0.5, 0.5, 1, 1]
    boxes = torch.tensor([first, copy, other, [0, 0.6, 0.2, 1], copy])
    scores = torch.tensor([0.9, 0.8, 0.7, 0, 0.1])  # padding scores 0
    keep = dab_quick.get_nms_mask(scores[None], boxes[None])
    assert dab_quick.select_topk_proposals(scores[None], keep, 3).tolist() == [[0, 2, 4]]


def test_peak_is_suppressed_by_its_own_class_or_by_a_high_iou():
    person, vest = [0, 0, 1, 1], [0, 0, 1, 0.6]
    peaks = [(person, 0, 0.9), (vest, 0, 0.8), (person, 2, 0.7), ([2, 2, 3, 3], 0, 0.6)]

    def get_kept_indices(second_label):
        scores, boxes = torch.zeros(1, 8, 3), torch.zeros(1, 8, 4)
        for index, (box, label, score) in enumerate(peaks):
            scores[0, 2 * index, second_label if index == 1 else label] = score
            boxes[0, 2 * index] = torch.tensor(box)
        scores[0, 7, 0] = 0.5  # beside a better token, so no peak
        return dab_quick.get_peak_mask(scores, boxes, torch.ones(1, 1, 8), 4)[0].nonzero().flatten()

    assert get_kept_indices(second_label=0).tolist() == [0, 6]
    assert get_kept_indices(second_label=1).tolist() == [0, 2, 6]


def test_token_is_a_peak_only_in_its_own_best_class():
    scores = torch.tensor([[[0.9, 0.1], [0.8, 0.2], [0.0, 0.0]]])  # the second peaks in class 1
    disjoint_boxes = torch.tensor([[[0.0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]])
    keep = dab_quick.get_peak_mask(scores, disjoint_boxes, torch.ones(1, 1, 3), 2)
    assert keep.tolist() == [[True, False, False]]


def test_roi_features_are_sampled_relative_to_the_unpadded_image():
    valid = torch.zeros(1, 30, 50, dtype=torch.bool)
    valid[:, :20, :40] = True
    feature_map = get_cell_centers(valid).mT.unflatten(
        -1, (30, 50)
    )  # each cell holds its own position
    roi_features = dab_quick.sample_roi_features(
        feature_map, valid, torch.tensor([[[0.4, 0.5, 0.2, 0.5]]])
    )
    x, y = roi_features.view(2, 7, 7)
    torch.testing.assert_close(x, torch.linspace(0.26, 0.54, 7).expand(7, 7))
    torch.testing.assert_close(y.T, torch.linspace(0.15, 0.85, 7).expand(7, 7))


def test_fine_boxes_are_measured_in_cells_and_updated_relative_to_anchors():
    model = make_tiny_model(**FINE_QUICK_CONFIG)
    for side in (64, 256):
        boxes_xyxy = model(torch.randn(1, 3, side, side)).proposals.boxes_xyxy
        widths = side * (boxes_xyxy[..., 2] - boxes_xyxy[..., 0])
        assert widths.flatten().tolist() == pytest.approx([24] * (side // 4) ** 2, abs=1e-3)

    anchors = torch.tensor([[0.5, 0.5, 0.4, 0.2], [0.1, 0.9, 0.004, 0.002]])
    large, small = model.decoder.move(anchors, torch.randn(32)) - anchors
    torch.testing.assert_close(large, 100 * small, atol=1e-4, rtol=0)


def test_token_inside_two_targets_is_assigned_to_the_smaller():
    boxes = torch.tensor([[0.5, 0.5, 0.9, 0.9], [0.5, 0.5, 0.3, 0.3]])
    logits = torch.full((1, 100, 2), -30.0, requires_grad=True)
    valid = torch.ones(1, 10, 10, dtype=torch.bool)
    proposals = Proposals(logits, xyxy(boxes[1]).repeat(1, 100, 1), valid, None, None)

    losses = dab_quick.proposal_loss(
        proposals, pad_targets([{"labels": torch.tensor([0, 1]), "boxes": boxes}])
    )
    losses["proposal_class"].sum().backward()
    assert (logits.grad[0, :, 1] < 0).nonzero().flatten().tolist() == [44, 45, 54, 55]
    assert (logits.grad[0, :, 0] < 0).sum() == 36 - 4


def test_box_voting_is_the_weighted_mean_of_overlapping_proposals():
    boxes = torch.tensor([[[0, 0, 0.4, 0.4], [0, 0, 0.5, 0.4], [0.5, 0.5, 1, 1]]])
    scores = torch.tensor([[0.64, 1, 1]])  # times the squared IoUs: 0.64, 0.64 and 0
    voted = dab_quick.apply_box_voting(torch.tensor([[0]]), scores, boxes)
    assert voted.flatten().tolist() == pytest.approx([0, 0, 0.45, 0.4])


def test_proposed_anchors_depend_on_the_image():
    first, second = make_tiny_model(**COARSE_QUICK_CONFIG)(torch.randn(2, 3, 64, 64)).anchors[0]
    assert (first - second).abs().max() > 0.1


def test_central_tokens_are_positives_and_a_tiny_target_gets_the_nearest():
    boxes = torch.tensor([[0.3, 0.3, 0.4, 0.4], [0.87, 0.87, 0.01, 0.01]])
    valid = torch.ones(1, 10, 10, dtype=torch.bool)
    predicted = torch.tensor([0.21, 0.22, 0.61, 0.62]).repeat(1, 100, 1).requires_grad_()
    proposals = Proposals(torch.zeros(1, 100, 2), predicted, valid, None, None)

    losses = dab_quick.proposal_loss(
        proposals, pad_targets([{"labels": torch.tensor([0, 1]), "boxes": boxes}])
    )
    losses["proposal_box"].sum().backward()
    assert predicted.grad.any(dim=-1).nonzero()[:, 1].tolist() == [22, 23, 32, 33, 88]


def test_thin_target_inside_a_large_one_gets_exactly_one_token():
    boxes = torch.tensor([[0.5, 0.5, 0.9, 0.9], [0.49, 0.46, 0.01, 0.3]])
    logits = torch.full((1, 100, 2), -30.0, requires_grad=True)
    valid = torch.ones(1, 10, 10, dtype=torch.bool)
    proposals = Proposals(logits, xyxy(boxes[1]).repeat(1, 100, 1), valid, None, None)

    losses = dab_quick.proposal_loss(
        proposals, pad_targets([{"labels": torch.tensor([0, 1]), "boxes": boxes}])
    )
    losses["proposal_class"].sum().backward()
    assert (logits.grad[0, :, 1] < 0).nonzero().flatten().tolist() == [44]


def test_one_to_many_weights_sum_to_1_for_a_target():
    target = {"labels": torch.tensor([0]), "boxes": torch.tensor([[0.5, 0.5, 0.4, 0.4]])}
    near, far = [0.5, 0.5, 0.2, 0.4], [0.1, 0.1, 0.1, 0.1]
    boxes = torch.tensor([[[near, near, far]]])
    errors = dab_quick.one_to_many_loss(Output(None, boxes, boxes), pad_targets([target]))
    assert errors.flatten().tolist() == pytest.approx([1, 1, 0])  # (5 * 0.2 + 2 * 0.5) / 2


@pytest.mark.parametrize("counts", [[0, 0], [40, 1]])
@pytest.mark.parametrize("changes", [COARSE_QUICK_CONFIG, FINE_QUICK_CONFIG], ids=str)
def test_losses_are_finite_without_targets_and_with_more_targets_than_tokens(counts, changes):
    model = make_tiny_model(**changes)
    output = model(torch.randn(2, 3, 16, 16))
    sum(model.loss(output, make_random_targets(counts)).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_input_shape_is_a_multiple_of_the_stride_with_proposals():
    assert dab_detr.input_shape((500, 333), Config(size=200, stages=3)) == (200, 300)
    assert dab_detr.input_shape((500, 333), Config(size=200, stages=3, proposals=True)) == (
        192,
        304,
    )


def test_padding_does_not_change_the_output(device):
    model = make_tiny_model(**COARSE_QUICK_CONFIG).to(device)
    model.backbone = torch.nn.Identity()  # so that the encoder gets this feature map
    feature_map = torch.randn(1, 128, 6, 8, device=device)
    valid = torch.zeros(1, 48, 64, dtype=torch.bool, device=device)
    valid[:, :32, :40] = True  # 4 x 5 cells
    unpadded = model(feature_map[..., :4, :5])
    torch.testing.assert_close(
        tuple(model(feature_map, valid)), tuple(unpadded), atol=1e-4, rtol=1e-4
    )


def test_loss_has_the_extra_terms_and_trains_every_parameter(device):
    model = make_tiny_model(**COARSE_QUICK_CONFIG).to(device)
    output = model(torch.randn(2, 3, 40, 56, device=device))
    targets = make_random_targets([2, 1], device)
    losses = model.loss(output, targets)
    assert losses.keys() >= {"proposal_class", "proposal_box", "one_to_many"}
    torch.testing.assert_close(losses, model.loss(output, targets, 3, 2))
    sum(losses.values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_replace_keeps_the_proposals():
    model = make_tiny_model(**FINE_QUICK_CONFIG)
    output = model(torch.randn(1, 3, 32, 32))
    targets = make_random_targets([2])
    replaced = output._replace(logits=output.logits.clone())
    torch.testing.assert_close(model.loss(replaced, targets), model.loss(output, targets))


class Variant(dab_detr.DABDETR):
    pass


def test_variant_with_proposals_can_be_pickled():
    model = make_tiny_model(Variant, **COARSE_QUICK_CONFIG)
    restored = pickle.loads(pickle.dumps(model))
    images = torch.randn(1, 3, 32, 32)
    assert type(restored) is type(model)
    torch.testing.assert_close(tuple(restored(images)), tuple(model(images)))
