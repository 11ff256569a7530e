import inspect
import itertools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from d2q.errors import UserError
from d2q.geometry.boxes import convert_detectron2_to_corners
from d2q.modeling import OrientedDETR, SetCriterion, Targets, TimmBackbone, layers
from d2q.modeling.oriented_decoder import decoder as oriented_decoder
from d2q.modeling.rcnn_head import extract_rotated_roi_features
from d2q.ops import convex_iou
from d2q.ops.attention import compute_reference_attention

ABLATION_FLAGS = ["points_head", "decoupled", "dynamic", "two_stage", "fpn"]
parametrize_decoders = pytest.mark.parametrize(
    "decoder_options", [dict(denoising_pairs=4), dict(own_axes=True)], ids=["point", "oriented"]
)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
        return operator(*args, **kwargs or {})


def compute_total_loss(network, images, targets):
    options = dict(shared_boxes=1, crowd_damping=0.5) if network.init_kwargs["own_axes"] else {}
    criterion = SetCriterion(point_weight=2, iou_aware=True, **options)
    return sum(criterion(network.compute_outputs(images, targets), targets).values())


def translate_token_centers(grid, offset):
    grid.centers += offset


def compute_loss_and_gradients(network, images, targets):
    torch.manual_seed(1)
    loss = compute_total_loss(network, images, targets)
    return loss, *torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize("disabled", [None, *ABLATION_FLAGS])
@pytest.mark.parametrize("counts", [(0, 0), (5, 0), (400, 1)], ids=["empty", "few", "more than queries"])
def test_all_parameters_get_finite_gradients(make_network, make_batch, disabled, counts):
    network = make_network(denoising_pairs=4, **{flag: flag != disabled for flag in ABLATION_FLAGS})
    assert all(
        tensor.isfinite().all() for tensor in compute_loss_and_gradients(network, *make_batch(*counts))
    )


def test_dynamic_queries_keep_the_top_scores(make_network, make_batch):
    network = make_network(perturbed=True)
    for parameter in network.decoder.layers[1].box_head.moves[-1].parameters():
        parameter.data.zero_()
    first, second, third = network.compute_outputs(make_batch(0)[0]).decoded
    assert [layer.points.shape[1] for layer in (first, second, third)] == [24, 16, 12]
    topk_indices = first.logits[0].amax(-1).argsort(descending=True)[:16]
    torch.testing.assert_close(second.points[0], first.points[0, topk_indices])


def test_decoupled_branches_feed_separate_heads_and_are_summed(make_network, make_batch):
    network = make_network(perturbed=True, dynamic=False)
    layer, features = network.decoder.layers[0], []
    for module in layer.branches:
        module.register_forward_hook(lambda _, __, output: features.append(output))
    network.decoder.layers[1].register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].features))
    predictions = network.compute_outputs(make_batch(0)[0]).decoded[0]
    torch.testing.assert_close(features[2], features[0] + features[1])
    for output, expected in ((predictions.logits, [True, False]), (predictions.points, [False, True])):
        gradients = torch.autograd.grad(output.sum(), features[:2], allow_unused=True, retain_graph=True)
        assert [gradient is not None for gradient in gradients] == expected


def test_denoising_queries_do_not_leak_into_matching_queries(make_network, make_batch):
    network, (images, targets) = make_network(perturbed=True, denoising_pairs=6), make_batch(4, 0)
    torch.testing.assert_close(
        network.compute_outputs(images, targets).decoded, network.compute_outputs(images).decoded
    )


def test_positive_denoising_queries_have_higher_iou_than_negatives(make_network, make_batch):
    images, targets = make_batch(3)
    denoising = make_network(denoising_pairs=60).compute_outputs(images, targets).denoising
    positive_ious, negative_ious = convex_iou(
        denoising.queries.points.view(2, 60, 9, 2),
        targets.corners[:, denoising.target_indices[0]].expand(2, -1, -1, -1),
        aligned=True,
    )
    assert positive_ious.mean() > 0.5 > 0.35 > negative_ious.mean()


@parametrize_decoders
def test_loss_and_gradients_are_invariant_to_padding(make_network, make_batch, decoder_options):
    network, (images, targets) = make_network(perturbed=True, **decoder_options), make_batch(5, 2)
    padded = Targets(targets.corners.repeat(1, 4, 1, 1), targets.labels.repeat(1, 4), targets.counts)
    torch.testing.assert_close(
        compute_loss_and_gradients(network, images, padded),
        compute_loss_and_gradients(network, images, targets),
    )


@parametrize_decoders
def test_native_attention_matches_the_reference(make_network, make_batch, monkeypatch, decoder_options):
    network, (images, targets) = make_network(perturbed=True, **decoder_options), make_batch(5, 2)

    def run_network():
        with OperatorRecorder() as recorder:
            results = compute_loss_and_gradients(network.train(), images, targets), network.eval()(images)
        return *results, any(operator is torch.ops.d2q.attention.default for operator, _ in recorder.calls)

    actual_gradients, actual_detections, uses_native_op = run_network()
    assert uses_native_op
    for module in (layers, oriented_decoder):
        monkeypatch.setattr(module, "deformable_attention", compute_reference_attention)
    expected_gradients, expected_detections, uses_native_op = run_network()
    assert not uses_native_op
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(actual_detections[1:], expected_detections[1:], atol=1e-3, rtol=1e-4)


@parametrize_decoders
def test_loss_compiles_without_graph_breaks(make_network, make_batch, decoder_options):
    network, batch = make_network(perturbed=True, **decoder_options, decoder_layers=2), make_batch(5, 0)
    compiled = torch.compile(compute_total_loss, fullgraph=True, backend="eager")
    losses = [(torch.manual_seed(0), run(network, *batch))[1] for run in (compiled, compute_total_loss)]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(
    "options",
    [
        dict(denoising_pairs=4),
        dict(own_axes=True),
        dict(points_head=False, two_stage=False),
        dict(rcnn_head=True),
    ],
)
def test_training_step_is_cuda_graph_capturable(make_network, make_batch, options):
    """Within a bucket, a step runs the same operators on the same shapes, without host synchronization."""
    network, recordings = make_network(**options), []
    for batch in (make_batch(0, 0), make_batch(8, 3)):
        network.zero_grad()
        with OperatorRecorder() as recorder:
            compute_total_loss(network, *batch).backward()
        recordings.append(recorder.calls)
    assert recordings[0] == recordings[1]
    sync_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # `index` only synchronizes for boolean masks.
    operators = {operator for operator, _ in recordings[0]} - {torch.ops.aten.index.Tensor}
    assert not [operator for operator in operators if sync_tags & set(operator.tags)]
    assert torch.ops.aten.lift_fresh.default not in operators  # a copy from the host


@pytest.mark.parametrize("options", [dict(two_stage=False), dict(own_axes=True)], ids=["point", "oriented"])
def test_geometry_stays_fp32_under_autocast(make_network, make_batch, options):
    network, (images, _) = make_network(perturbed=True, dynamic=False, **options), make_batch(0)
    # Move the queries to about 25,000 px, where bf16 has a resolution of 128 px.
    if network.init_kwargs["own_axes"]:
        network.queries.register_forward_pre_hook(
            lambda _, inputs: translate_token_centers(inputs[1], 25_000)
        )
        for head in (network.queries.class_head, network.queries.ranking_class_head):
            head.weight.data.zero_()  # select the same tokens in both precisions
    else:
        network.queries.places.data += 200
    expected = network.compute_outputs(images).decoded[-1].points
    with torch.autocast("cpu", torch.bfloat16):
        actual = network.compute_outputs(images).decoded[-1].points
    assert expected.min() > 20_000
    # Sorted, since rounding may reorder queries of similar scores.
    torch.testing.assert_close(actual.sort(1).values, expected.sort(1).values, atol=1, rtol=0)


def test_init_kwargs_hold_every_option_in_signature_order(make_network):
    parameters = inspect.signature(OrientedDETR).parameters
    expected = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    init_kwargs = make_network(first_queries=None, strides=(8, 16)).init_kwargs
    assert list(init_kwargs) == expected
    assert (init_kwargs["first_queries"], init_kwargs["strides"]) == (None, [8, 16])


@parametrize_decoders
def test_network_overfits_one_image(make_network, make_batch, decoder_options):
    network = make_network(**decoder_options, decoder_layers=2, encoder_layers=0)
    images, targets = make_batch(3)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 250)
    for _ in range(250):
        optimizer.zero_grad()
        compute_total_loss(network, images, targets).backward()
        optimizer.step()
        schedule.step()
    corners, _, labels, _ = network.eval()(images)
    ious, indices = convex_iou(corners[0, :3], targets.corners[0, :3]).max(0)
    assert ious.min() > 0.7 and labels[0, indices].equal(targets.labels[0, :3])


@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "swin_tiny_patch4_window7_224"])
def test_timm_backbone_has_declared_shapes_and_finite_gradients(make_network, make_batch, name):
    backbone = TimmBackbone(name, pretrained=False, input_size=128, checkpointing=True)
    feature_maps = backbone(torch.zeros(1, 3, 128, 128))
    assert {key: tuple(level.shape[1:]) for key, level in feature_maps.items()} == {
        key: (shape.channels, 128 // shape.stride, 128 // shape.stride)
        for key, shape in backbone.output_shape().items()
    }
    assert all(
        tensor.isfinite().all()
        for tensor in compute_loss_and_gradients(make_network(backbone), *make_batch(2))
    )


def test_frozen_batch_norms_stay_fixed_and_fuse_exactly():
    backbone = TimmBackbone("resnet18", pretrained=False, norm="frozen").train()
    images = torch.randn(2, 3, 64, 64)
    norms = [module for module in backbone.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.data.uniform_(0.5, 1), norm.running_mean.fill_(0.1)
    expected = backbone(images)
    assert not any(norm.weight.requires_grad or norm.num_batches_tracked for norm in norms)
    backbone.fuse_batch_norms()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet-50", "hf-hub:timm/resnet18.a1_in1k", "resnet18.no_such_weights"])
def test_unknown_backbones_are_rejected(name):
    with pytest.raises(UserError, match="timm has no"):
        TimmBackbone(name, pretrained=False)


def test_roi_features_match_roi_align_rotated():
    pytest.importorskip("detectron2")
    import d2q.engine  # noqa: F401, I001 (first, or Detectron2 does not import under PyTorch 2.16)
    from detectron2 import _C
    from detectron2.layers import ROIAlignRotated

    if _C.__file__.endswith(".py"):
        pytest.skip("Detectron2 is installed without its compiled module")

    rng = np.random.default_rng(0)
    features = torch.tensor(rng.normal(size=(2, 5, 12, 16))).float()
    boxes = rng.uniform([-10, -10, 4, 4, -180], [140, 110, 90, 50, 180], (2, 20, 5))
    rois = torch.tensor(
        [[index, *boxes[index, i]] for index, i in itertools.product(range(2), range(20))]
    ).float()
    expected = ROIAlignRotated((7, 7), 1 / 8, 2)(features, rois)
    actual = extract_rotated_roi_features(
        features, torch.tensor(convert_detectron2_to_corners(boxes)).float().view(2, 20, 4, 2), 8
    )
    torch.testing.assert_close(actual.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)


@parametrize_decoders
def test_rcnn_head_starts_as_identity_and_freezes_the_detector(make_network, make_batch, decoder_options):
    detector, extended = (
        make_network(perturbed=True, **decoder_options).eval(),
        make_network(rcnn_head=True, **decoder_options).eval(),
    )
    extended.load_state_dict(extended.state_dict() | detector.state_dict())
    images, _ = make_batch(0)
    expected, actual = detector(images), extended(images)
    torch.testing.assert_close(actual[1:3], expected[1:3])
    assert convex_iou(actual[0], expected[0], aligned=True).min() > 0.999
    assert {name.split(".")[0] for name, weight in extended.named_parameters() if weight.requires_grad} == {
        "rcnn_head"
    }
