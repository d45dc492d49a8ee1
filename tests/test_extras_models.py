"""Each related model in extras/, against its paper or transformers' implementation."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou

from dab_detr import (
    Config,
    Memory,
    Output,
    PositionalQuery,
    detect,
    load,
    postprocess,
    xyxy,
)
from dab_quick import get_cell_centers
from extras import deformable, dense, sam, smca, vit
from extras.anchor_detr import AnchorDETR
from extras.conditional import ConditionalDETR
from extras.denoising import DenoisingDETR
from extras.detr import DETR
from tests.helpers import (
    CPU_FLAGS,
    TINY_CONFIG,
    TINY_FLAGS,
    create_hub_snapshot,
    get_cli_error,
    load_weights,
    make_random_boxes,
    make_random_targets,
    make_tiny_model,
    run_cli,
)


@pytest.fixture
def transformers():
    pytest.importorskip("timm")
    return pytest.importorskip("transformers")


def make_memory(tokens, valid):
    return Memory(tokens, torch.zeros_like(tokens), valid.flatten(1)[:, None, None], valid)


# ---- DETR ----


def test_detr_equals_transformers_in_outputs_and_loss(transformers):
    sizes = dict(encoder_layers=1, decoder_layers=1, num_queries=5, num_labels=3, init_std=0.05)
    baseline = transformers.DetrForObjectDetection(transformers.DetrConfig(**sizes)).eval()
    baseline.save_pretrained("baseline")
    model = load("baseline", DETR)
    images = torch.randn(2, 3, 64, 96)
    targets = make_random_targets([2, 1])
    labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in targets]

    output = model(images, None, targets)
    expected = baseline(images, labels=labels)
    torch.testing.assert_close(output.logits[-1], expected.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(output.boxes[-1], expected.pred_boxes, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sum(model.loss(output, targets).values()), expected.loss)
    expected_scores = expected.logits[0].softmax(-1)[:, :-1].amax(-1).sort(descending=True).values
    scores = postprocess(model(images), [(64, 96)])[0]["scores"]
    torch.testing.assert_close(scores[scores > 0], expected_scores.detach())


def test_the_detr_backbone_equals_detrs_encoder_and_is_frozen(transformers):
    baseline = transformers.DetrForObjectDetection(transformers.DetrConfig(decoder_layers=1)).eval()
    baseline.save_pretrained(create_hub_snapshot("facebook/detr-resnet-50"))
    backbone = make_tiny_model(backbone="detr").load_imagenet().backbone
    tokens = []
    backbone.encoder.register_forward_hook(lambda _, __, memory: tokens.append(memory.tokens))

    images = torch.randn(1, 3, 64, 96)
    assert backbone(images).shape == (1, 32, 4, 6)
    expected = baseline(images).encoder_last_hidden_state
    torch.testing.assert_close(tokens, [expected], atol=1e-4, rtol=1e-4)

    valid = torch.ones(1, 64, 96, dtype=torch.bool)
    valid[..., 64:] = False
    backbone(images, valid)
    expected = baseline(images, valid.long()).encoder_last_hidden_state
    torch.testing.assert_close(tokens[-1][:, :2], expected[:, :2], atol=1e-4, rtol=1e-4)
    trainable = {name.split(".")[0] for name, p in backbone.named_parameters() if p.requires_grad}
    assert trainable == {"fine", "coarse", "blend"}


# ---- Conditional DETR ----


def test_conditional_detr_equals_transformers(transformers):
    sizes = dict(encoder_layers=1, decoder_layers=3, num_queries=5, num_labels=3, init_std=0.05)
    config = transformers.ConditionalDetrConfig(**sizes)
    baseline = transformers.ConditionalDetrForObjectDetection(config).eval()
    for name, parameter in baseline.named_parameters():
        if "query_position" in name or "ref_point" in name:
            parameter.data *= 5  # spreads the reference points over the image
    baseline.save_pretrained("baseline")
    images = torch.randn(2, 3, 64, 96)
    valid = torch.ones(2, 64, 96, dtype=torch.bool)
    valid[1, :, 64:] = False

    output = load("baseline", ConditionalDETR)(images, valid)
    expected = baseline(images, valid.long())
    torch.testing.assert_close(output.logits[-1], expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.boxes[-1], expected.pred_boxes, atol=1e-4, rtol=0)
    assert expected.pred_boxes[..., :2].std(dim=1).min() > 0.05
    assert "extras/conditional.py" in get_cli_error("--predict=baseline", "--weights=baseline")


# ---- Anchor DETR ----


def make_anchor_detr():
    return make_tiny_model(AnchorDETR, points=True, update=False, modulate=False, patterns=3)


def test_row_column_attention_equals_the_outer_product_and_ignores_padding():
    attention = make_anchor_detr().decoder.layers[0].cross_attn
    valid = torch.ones(1, 4, 5, dtype=torch.bool)
    valid[:, 3:], valid[:, :, 4:] = False, False
    memory = Memory(torch.randn(1, 20, 32), torch.randn(1, 9, 32), None, valid)
    content = torch.randn(1, 7, 32)
    positional_query = PositionalQuery(None, None, torch.randn(1, 7, 64))

    row_weights, column_weights = attention.compute_weights(content, positional_query, memory)
    cell_weights = (row_weights[..., :, None] * column_weights[..., None, :]).flatten(-2)
    values = attention.value(memory.tokens).unflatten(-1, (2, 16)).transpose(1, 2)
    attn_output = (cell_weights @ values).transpose(1, 2).flatten(2)
    expected = attention.norm(content + attention.out(attn_output))
    torch.testing.assert_close(attention(content, positional_query, memory), expected)

    memory = memory._replace(tokens=memory.tokens.where(valid.flatten(1)[..., None], 9.0))
    torch.testing.assert_close(attention(content, positional_query, memory), expected)


def test_patterns_share_an_anchor_point_and_predict_different_logits():
    output = make_anchor_detr()(torch.randn(1, 3, 48, 48))
    anchors = output.anchors[:, 0].unflatten(1, (3, 6))  # (layer, pattern, point, 4)
    assert (anchors == anchors[0, 0]).all()
    assert output.logits[-1, 0].unflatten(0, (3, 6)).std(dim=0).min() > 1e-4


# ---- DN-DETR ----


def test_a_noised_query_affects_only_its_own_group(monkeypatch):
    model = DenoisingDETR(Config(3, **TINY_CONFIG))
    images = torch.randn(2, 3, 48, 48)
    targets = make_random_targets([3, 1])
    decode = model.decoder.forward

    def compute_logits(perturbed_indices):
        def decode_perturbed(content, anchors, *args):
            anchors = anchors.clone()
            anchors[:, perturbed_indices] *= 0.5
            return decode(content, anchors, *args)

        torch.manual_seed(1)
        monkeypatch.setattr(model.decoder, "forward", decode_perturbed)
        return model(images, None, targets).logits

    inference_logits = model(images).logits
    training_logits = compute_logits([])
    torch.testing.assert_close(training_logits[:, :, :6], inference_logits, atol=1e-5, rtol=0)
    is_changed = (compute_logits([6]) - training_logits).abs().amax((0, 1, 3)) > 1e-6
    assert is_changed.nonzero().flatten().tolist() == [6, 7, 8]  # the first group


def test_the_denoising_loss_is_zero_for_exact_reconstructions():
    model = DenoisingDETR(Config(3, **TINY_CONFIG))
    targets = make_random_targets([2, 1])
    logits = torch.full((2, 2, 16, 3), -30.0)
    boxes = torch.full((2, 2, 16, 4), 0.3)
    logits[:, 1, 7::2] = 30  # padding, which the loss must ignore
    for image, target in enumerate(targets):
        for index, (label, box) in enumerate(zip(target["labels"], target["boxes"])):
            logits[:, image, 6 + index :: 2, label] = 30
            boxes[:, image, 6 + index :: 2] = box
    losses = model.loss(Output(logits, boxes, boxes), targets)
    assert all((loss < 1e-5) == ("denoising" in name) for name, loss in losses.items())


def test_denoising_fine_tunes_a_base_checkpoint_but_does_not_resume_it(shapes):
    run_cli(*TINY_FLAGS, "--coco", shapes, "--epochs=1", "--preset=small", "--out=base")
    flags = [*CPU_FLAGS, "--coco", shapes, "--epochs=1", "--weights=base", "--groups=2"]
    run_cli(*flags, "--out=denoising", kind=DenoisingDETR)
    model = load("denoising/best.pt", DenoisingDETR)
    assert model.class_embedding.num_embeddings == 3 and model.config.groups == 2
    assert "DenoisingDETR" in get_cli_error("--resume=denoising")
    assert "DABDETR" in get_cli_error("--resume=base", kind=DenoisingDETR)


# ---- SMCA ----


def test_the_gaussian_peaks_at_the_anchor_and_widens_with_w_and_h():
    attention = make_tiny_model(smca.SMCA).decoder.layers[0].cross_attn
    valid = torch.ones(1, 24, 28, dtype=torch.bool)
    valid[:, 20:], valid[:, :, 20:] = False, False
    anchors = torch.tensor(
        [[[0.325, 0.625, w, h] for w, h in [(0.1, 0.1), (0.4, 0.1), (0.1, 0.4)]]]
    )
    memory = make_memory(torch.zeros(1, 1, 1), valid)
    log_prior = attention.compute_log_prior(torch.randn(1, 3, 32), anchors, memory)
    small, wide, tall = log_prior[0, 0].view(3, 24, 28)[:, :20, :20]

    assert [divmod(int(prior.argmax()), 20) for prior in (small, wide, tall)] == [(12, 6)] * 3
    right, below = (12, 9), (15, 6)
    torch.testing.assert_close((tall[right], wide[below]), (small[right], small[below]))
    assert tall[below] > small[below] + 1 and wide[right] > small[right] + 1


# ---- Deformable attention ----


def make_levels(*feature_maps):
    """NaN marks padding."""
    return [deformable.Level(values, values[..., 0].isfinite()) for values in feature_maps]


def test_sampling_equals_transformers_multi_scale_deformable_attention(transformers):
    from transformers.models.deformable_detr import modeling_deformable_detr

    shapes = [(12, 20), (6, 10), (3, 5)]
    feature_maps = [torch.randn(2, *shape, 32) for shape in shapes]
    points = torch.rand(2, 7, 4, 3, 5, 2) * 1.2 - 0.1  # some are outside the image
    weights = torch.rand(2, 7, 4, 3, 5)

    values = torch.cat([feature_map.flatten(1, 2) for feature_map in feature_maps], dim=1)
    values = values.unflatten(-1, (4, 8))
    baseline = modeling_deformable_detr.MultiScaleDeformableAttention()
    expected = baseline(values, torch.tensor(shapes), shapes, None, points, weights, 64)
    output = deformable.sample_levels(make_levels(*feature_maps), points, weights)
    torch.testing.assert_close(output, expected)


def test_deformable_attention_ignores_padding():
    feature_map = torch.randn(1, 6, 10, 32)
    padded = F.pad(feature_map, (0, 0, 0, 3, 0, 2), value=torch.nan)
    points = torch.rand(1, 50, 4, 1, 5, 2) * 2 - 0.5
    weights = torch.rand(1, 50, 4, 1, 5)
    expected = deformable.sample_levels(make_levels(feature_map), points, weights)
    output = deformable.sample_levels(make_levels(padded), points, weights)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)


def test_deformable_attention_has_three_feature_levels():
    model = make_tiny_model(deformable.Deformable, stages=4)
    levels = model.encode(torch.randn(1, 3, 64, 96), None).levels
    assert [level.feature_map.shape[1:3] for level in levels] == [(8, 12), (4, 6), (2, 3)]


# ---- SAM-DETR ----


def test_salient_features_are_sampled_at_points_inside_the_anchor():
    attention = make_tiny_model(sam.SAMDETR, heads=8).decoder.layers[0].cross_attn
    torch.nn.init.normal_(attention.choose.weight)
    valid = torch.ones(2, 40, 60, dtype=torch.bool)
    valid[1, 30:], valid[1, :, 45:] = False, False
    tokens = get_cell_centers(valid).repeat(1, 1, 16)  # a token's features are its position
    anchors = make_random_boxes(2, 9)

    points, features = attention.sample_salient_points(anchors, make_memory(tokens, valid))
    top_left, bottom_right = xyxy(anchors)[:, :, None].chunk(2, dim=-1)
    assert (points >= top_left - 1e-6).all() and (points <= bottom_right + 1e-6).all()
    half_bin = anchors[:, :, None, 2:] / sam.ROI_SIZE / 2
    expected = points.clamp(top_left + half_bin, bottom_right - half_bin)
    torch.testing.assert_close(features[..., :2], expected, atol=1e-4, rtol=0)
    assert points.std(dim=2).mean() > 0.02


# ---- ViT ----


def test_vit_features_equal_transformers_on_a_non_square_image(transformers):
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    baseline = transformers.Dinov2Model(config).eval()
    for parameter in baseline.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    baseline.save_pretrained(create_hub_snapshot("facebook/dinov2-small"))

    backbone = vit.ViTDETR(vit.ViTConfig(**TINY_CONFIG, tuned_blocks=1)).load_imagenet().backbone
    images = torch.randn(2, 3, 4 * 14, 7 * 14)
    expected = baseline(images).last_hidden_state[:, 1:]
    tokens = backbone.forward_features(images).flatten(2).mT
    torch.testing.assert_close(tokens, expected, atol=1e-4, rtol=0)
    trainable = {name[:9] for name, p in backbone.named_parameters() if p.requires_grad}
    assert trainable == {"blocks.11"}


# ---- The dense detector ----


def make_dense_model(**changes):
    return dense.Dense(dense.DenseConfig(3, **TINY_CONFIG | changes))


def test_assignment_follows_iou_and_is_soft_above_temperature_zero():
    log_shapes = torch.tensor([[0.1, 0.1], [0.1, 0.4], [0.4, 0.4], [0.4, 0.1], [0.2, 0.2]]).log()
    sizes = torch.tensor([[0.12, 0.35], [0.5, 0.5]])
    assert dense.assign_shapes(log_shapes, sizes, 0).tolist() == [[0, 1, 0, 0, 0], [0, 0, 1, 0, 0]]
    weights = dense.assign_shapes(log_shapes, sizes, 2)
    assert weights.argmax(dim=1).tolist() == [1, 2] and weights.min() > 0.05
    torch.testing.assert_close(weights.sum(dim=1), torch.ones(2))


def test_only_the_cell_that_contains_a_target_center_gets_a_box_gradient():
    model = make_dense_model()
    valid = torch.ones(1, 48, 64, dtype=torch.bool)
    valid[:, :, 48:] = False  # 6 x 8 cells, of which 6 x 6 are the image
    targets = [{"labels": torch.tensor([1]), "boxes": torch.tensor([[0.9, 0.4, 0.2, 0.2]])}]
    output = model(torch.randn(1, 3, 48, 64), valid, targets)
    [gradient] = torch.autograd.grad(model.loss(output, targets)["box"], output.boxes)
    [index] = gradient[0, 0].any(dim=-1).nonzero().flatten().tolist()
    assert divmod(index // dense.NUM_SHAPES, 8) == (2, 5)


def test_initial_size_offsets_are_small_with_zero_mean():
    model = make_dense_model()
    output = model(torch.randn(2, 3, 48, 48), None, make_random_targets([1, 1]))
    log_sizes = output.boxes[0, ..., 2:].log().unflatten(1, (-1, dense.NUM_SHAPES))
    std, mean = torch.std_mean(log_sizes, dim=(0, 1))
    torch.testing.assert_close(mean, model.decoder.get_log_shapes(), atol=1e-4, rtol=0)
    assert std.max() < 0.2


def test_nms_leaves_no_same_class_pair_above_the_iou_threshold(shapes):
    [detections] = detect(make_dense_model(anchors=150), [shapes / "val/0.png"], threshold=1e-9)
    is_unclipped = ((detections["boxes"] > 0) & (detections["boxes"] < 128)).all(dim=1)
    boxes, labels = detections["boxes"][is_unclipped], detections["labels"][is_unclipped]
    iou = (box_iou(boxes, boxes) * (labels[:, None] == labels)).triu(diagonal=1)
    assert len(detections["boxes"]) < 150 and 0 < iou.max() <= dense.NMS_IOU_THRESHOLD


@pytest.mark.parametrize("flag", ["--learn-shapes", "--no-learn-shapes"])
def test_shapes_start_at_the_k_means_centroids_and_change_only_if_learned(shapes, flag):
    run_cli(*TINY_FLAGS, "--coco", shapes, "--epochs=1", flag, "--out=run", kind=dense.Dense)
    weights = load_weights("run")
    initial_shapes = weights["decoder.first_shapes"]
    assert initial_shapes.min() >= 16 / 128 and initial_shapes.max() <= 64 / 128  # as in the data
    assert weights["decoder.growth"].any() == (flag == "--learn-shapes")
    assert Path("run/shapes.png").exists()


def test_an_existing_shapes_png_is_not_overwritten(shapes):
    path = Path("run/shapes.png")
    path.parent.mkdir()
    path.write_text("user content")
    error = get_cli_error(*TINY_FLAGS, "--coco", shapes, "--out=run", kind=dense.Dense)
    assert "shapes.png" in error and path.read_text() == "user content"
