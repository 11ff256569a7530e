"""The detector as a Detectron2 meta-architecture."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from detectron2.config import CfgNode, configurable, instantiate
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances, RotatedBoxes
from torch import Tensor, nn

from d2q.data.raster.channels import Image, convert_to_rgb
from d2q.data.structures import compute_class_mask
from d2q.data.tiling.grid import get_pad_color
from d2q.engine.config import load_config
from d2q.engine.training.meta_arch import Batch, BatchedInputs, MetaArch
from d2q.geometry.boxes import convert_corners_to_detectron2, convert_detectron2_to_corners
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.inference.detector import Detector
from d2q.inference.tta import FlipTTA
from d2q.modeling import OrientedDETR, SetCriterion, Targets
from d2q.modeling.heading import roll_front_edge_first
from d2q.modeling.label_offset import LabelOffset
from d2q.serialization.detector import build_detector_metadata, save_detector
from d2q.serialization.metadata import ModelMetadata
from d2q.serialization.saved_model import SavedModel
from d2q.visualization import draw_boxes


def add_d2q_config(cfg: CfgNode) -> None:
    """Prepare a yacs config for `build_model` and `DefaultPredictor`. `D2Q_CONFIG` names a LazyConfig."""
    cfg.MODEL.META_ARCHITECTURE = "D2QDETR"
    cfg.MODEL.D2Q_CONFIG = "base"
    cfg.INPUT.FORMAT = "RGB"
    cfg.INPUT.MIN_SIZE_TEST = 0  # no resizing: the detector expects its training resolution


@META_ARCH_REGISTRY.register()
class D2QDETR(MetaArch):
    """Wraps `OrientedDETR`, which takes the remaining keyword arguments, and its criterion.

    An input has an `image` `[C, H, W]` and, in training, `instances` with `gt_classes` `[N]` and either
    `gt_corners` `[N, 4, 2]` in px or `RotatedBoxes` as `gt_boxes`. With `learns_label_offset`, instances
    that have `gt_augmentation_matrix` `[N, 2, 2]` also supervise the model metadata's `label_offset`.
    An optional `gt_has_heading` `[N]` excludes single objects of the `heading_classes` from the heading loss.

    An output has `instances` with `pred_boxes` (`RotatedBoxes`), `pred_corners` `[N, 4, 2]`, `pred_points`
    `[N, K, 2]`, `scores` and `pred_classes`, by descending score. An input with a `scene` instead of an
    image is tiled by `Detector`, and its output also has the `card`.
    """

    KWARGS_TARGET = OrientedDETR
    class_has_heading: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: nn.Module,
        card: ModelMetadata,
        criterion: SetCriterion,
        input_format: str = "RGB",
        learns_label_offset: bool = False,
        **network_kwargs: Any,
    ) -> None:
        super().__init__()
        self.criterion, self.input_format = criterion, input_format
        self.network = OrientedDETR(
            backbone, len(card.class_names), bool(card.heading_classes), **network_kwargs
        )
        class_has_heading = torch.from_numpy(compute_class_mask(card.class_names, card.heading_classes))
        self.register_buffer("class_has_heading", class_has_heading, persistent=False)
        self.label_offset = LabelOffset(card.label_offset)
        self.label_offset.requires_grad_(learns_label_offset and not self.network.rcnn_head)
        self.card = replace(card, queries=self.network.decoder.query_counts[-1])
        self._cached_detector: Detector | None = None  # reset whenever the weights may change
        self.register_load_state_dict_post_hook(_invalidate_detector_cache)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = load_config(cfg.MODEL.D2Q_CONFIG).model
        arguments = {key: instantiate(value) for key, value in model.items() if key != "_target_"}
        return arguments | {"input_format": cfg.INPUT.FORMAT}

    @property
    def card(self) -> ModelMetadata:
        x, y = (round(value, 3) for value in self.label_offset.compute_offset().tolist())
        return replace(self._model_metadata, label_offset=(x, y))

    @card.setter
    def card(self, card: ModelMetadata) -> None:
        self._model_metadata = card

    def collate_inputs(self, inputs: BatchedInputs) -> Batch:
        gt_instances = [sample["instances"].to("cpu") for sample in inputs]
        targets = Targets.from_sequences(
            [_get_gt_corners(instances) for instances in gt_instances],
            [instances.gt_classes for instances in gt_instances],
            pad_to_bucket=self.device.type != "cpu",
        )
        augmentation_matrix = torch.zeros(*targets.labels.shape, 2, 2)
        has_heading = torch.zeros_like(targets.labels, dtype=torch.bool)
        for index, instances in enumerate(gt_instances):
            fields = instances.get_fields()
            augmentation_matrix[index, : len(instances)] = fields.get("gt_augmentation_matrix", 0)
            has_heading[index, : len(instances)] = fields.get("gt_has_heading", True)
        return {
            "images": self._batch_images(inputs, min_size=0),
            "augmentation_matrix": augmentation_matrix,
            "corners": targets.corners,
            "labels": targets.labels,
            "counts": targets.counts,
            "has_heading": has_heading,
        }

    def compute_loss_sums(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        corners = self.label_offset(batch["corners"], batch["augmentation_matrix"])
        has_heading = batch["has_heading"] & self.class_has_heading[batch["labels"]]
        targets = Targets(corners, batch["labels"], batch["counts"], has_heading)
        outputs = self.network.compute_outputs(batch["images"], targets._replace(corners=corners.detach()))
        return self.criterion(outputs, targets), self.criterion.count_positives(outputs, targets)

    @torch.no_grad()
    def inference(self, inputs: BatchedInputs) -> BatchedInputs:
        return self._detect_in_images(inputs) if "image" in inputs[0] else self._detect_in_scenes(inputs)

    def train(self, mode: bool = True) -> Self:
        _invalidate_detector_cache(self)
        return super().train(mode)

    def get_metadata(self) -> dict[str, Any]:
        return build_detector_metadata(self.network, self.card, self._get_subclass_names())

    def save_model_file(self, path: Path) -> None:
        save_detector(path, self.network, self.card, self._get_subclass_names())

    def restore_saved_model(self, checkpoint: dict[str, Any]) -> None:
        saved = SavedModel.from_checkpoint(checkpoint)
        assert saved.card is not None
        self.load_state_dict(self.get_training_only_weights() | saved.weights)
        self.card = saved.card

    def get_training_only_weights(self) -> dict[str, Tensor]:
        """Return the weights of a subclass or a criterion, which a model file does not store."""
        weights = self.state_dict()
        return {key: weights[key] for key in weights if not key.startswith(("network.", "label_offset."))}

    def draw_samples(self, batch: Batch) -> Iterator[Image]:
        heading_classes = self._model_metadata.heading_classes
        fields = (batch[name].numpy() for name in ("images", "corners", "labels", "counts"))
        for image, corners, labels, count in zip(*fields, strict=True):
            pixels, class_names = convert_to_rgb(image.astype(np.uint8)), self._model_metadata.class_names
            yield draw_boxes(
                pixels,
                corners[:count],
                labels[:count],
                class_names,
                legend=False,
                heading_classes=heading_classes,
            )

    def get_compilable_modules(self) -> list[nn.Module]:
        return [*self.network.get_compilable_modules(), self.criterion]

    def build_tile_network(self) -> TorchNetwork:
        """Return an inference-only copy of the network, with its current weights."""
        use_amp = torch.is_autocast_enabled(self.device.type)
        return TorchNetwork(copy.deepcopy(self.network), self.card, str(self.device), use_amp)

    def _get_subclass_names(self) -> list[str]:
        return [] if type(self) is D2QDETR else [f"{type(self).__module__}.{type(self).__qualname__}"]

    def _detect_in_scenes(self, inputs: BatchedInputs) -> BatchedInputs:
        if self._cached_detector is None:
            self._cached_detector = Detector(self.build_tile_network())
        detector, outputs = self._cached_detector, []
        if inputs[0].get("flips"):
            detector = Detector(FlipTTA(detector.network))
        for result in detector.scan([sample["scene"] for sample in inputs], inputs[0]["min_score"]):
            detections = result.detections()
            empty_points = np.zeros((0, self.network.box_head.point_count, 2))
            points = empty_points if detections.points is None else detections.points
            fields = map(torch.from_numpy, (detections.corners, detections.scores, detections.labels, points))
            outputs.append(
                {"instances": self._build_instances(result.size[::-1], *fields), "card": detector.card}
            )
        return outputs

    def _detect_in_images(self, inputs: BatchedInputs) -> BatchedInputs:
        batch = self.move_to_device({"images": self._batch_images(inputs, self._model_metadata.tiling.size)})
        corners, scores, labels, points = self.network(batch["images"])
        input_sizes = [tuple(sample["image"].shape[1:]) for sample in inputs]
        output_sizes = [
            (sample.get("height", height), sample.get("width", width))
            for sample, (height, width) in zip(inputs, input_sizes, strict=True)
        ]
        if output_sizes != input_sizes:
            scales = points.new_tensor(output_sizes) / points.new_tensor(input_sizes)
            points = points * scales.flip(1)[:, None, None]
            front_vectors = (corners[..., :2, :].mean(-2) - corners.mean(-2)) * scales.flip(1)[:, None]
            corners = roll_front_edge_first(self.network.box_head.points_to_corners(points), front_vectors)
        offset = self.label_offset.compute_offset()
        results = zip(output_sizes, corners + offset, scores, labels, points + offset, strict=True)
        return [{"instances": self._build_instances(*fields)} for fields in results]

    def _build_instances(
        self, size: tuple[int, int], corners: Tensor, scores: Tensor, labels: Tensor, points: Tensor
    ) -> Instances:
        """`size` is (height, width)."""
        has_heading = self.class_has_heading.cpu()[labels.cpu()].numpy()
        boxes = convert_corners_to_detectron2(corners.double().cpu().numpy(), has_heading)
        fields = dict(pred_corners=corners, pred_points=points, scores=scores, pred_classes=labels)
        return Instances(size, pred_boxes=RotatedBoxes(corners.new_tensor(boxes)), **fields)

    def _batch_images(self, inputs: BatchedInputs, min_size: int) -> Tensor:
        """Return `[B, H, W, C]`, padded at the bottom and right to multiples of 32."""
        images = [sample["image"].cpu().permute(1, 2, 0) for sample in inputs]
        images = [image.flip(-1) for image in images] if self.input_format == "BGR" else images
        sides = (max(min_size, *(image.shape[axis] for image in images)) for axis in (0, 1))
        height, width = (-(-side // 32) * 32 for side in sides)
        batch = images[0].new_empty(len(images), height, width, images[0].shape[2])
        for padded_image, image in zip(batch, images, strict=True):
            if image.shape != padded_image.shape:
                padded_image[:] = image.new_tensor(get_pad_color(image.shape[2]))
            padded_image[: image.shape[0], : image.shape[1]] = image
        return batch


def _get_gt_corners(instances: Instances) -> Tensor:
    if instances.has("gt_corners"):
        return instances.gt_corners
    return torch.from_numpy(convert_detectron2_to_corners(instances.gt_boxes.tensor.numpy()))


def _invalidate_detector_cache(model: D2QDETR, *_: object) -> None:
    model._cached_detector = None
