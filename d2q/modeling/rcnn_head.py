"""The paper's optional RCNN head (†): second-stage refinement from rotated RoI features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.modeling import point_sets
from d2q.modeling.decoder_base import Predictions
from d2q.modeling.heads import BoxHead
from d2q.modeling.layers import build_zero_init_mlp

ROI_OUTPUT_SIZE = 7
ROI_SAMPLING_RATIO = 2  # samples per bin and axis
ROI_SCALE_FACTOR = 1.3  # localizing a box's edges needs context outside the box


def extract_rotated_roi_features(features: Tensor, corners: Tensor, stride: int) -> Tensor:
    """`ROIAlignRotated`: `[B, N, C, 7, 7]` from `features` `[B, C, H, W]` and `corners` `[B, N, 4, 2]` px."""
    height, width = features.shape[2:]
    grid_size = ROI_OUTPUT_SIZE * ROI_SAMPLING_RATIO
    fractions = (torch.arange(grid_size, device=features.device) + 0.5) / grid_size
    first, second, _, last = (corners[:, :, None, None] / stride).unbind(-2)
    positions = first + fractions[:, None] * (second - first) + fractions[:, None, None] * (last - first)
    x, y = positions.flatten(1, 2).unbind(-1)
    grid = torch.stack([x * (2 / width) - 1, y * (2 / height) - 1], dim=-1)
    sampled = F.grid_sample(features.float(), grid, padding_mode="border", align_corners=False)
    is_valid = (x >= -0.5) & (x <= width + 0.5) & (y >= -0.5) & (y <= height + 0.5)
    pooled = F.avg_pool2d(sampled * is_valid[:, None], ROI_SAMPLING_RATIO)
    return pooled.unflatten(2, (-1, ROI_OUTPUT_SIZE)).transpose(1, 2)


class RcnnHead(nn.Module):
    """Predicts zero-initialized residuals to the detector's logits and boxes, with one-to-one assignment."""

    def __init__(self, embed_dim: int, num_classes: int, head_type: type[BoxHead]) -> None:
        super().__init__()
        self.box_head_type = head_type
        roi_channels, hidden_dim = embed_dim // 4, 4 * embed_dim
        self.narrow = nn.Conv2d(embed_dim, roi_channels, 1)  # channel reduction
        input_dim = roi_channels * ROI_OUTPUT_SIZE**2
        self.corrections = build_zero_init_mlp(input_dim, hidden_dim, hidden_dim, num_classes + 5)

    def forward(self, predictions: Predictions, feature_map: Tensor, stride: int) -> Predictions:
        """Refine `predictions` with `feature_map` `[B, C, H, W]`, whose `stride` is in px."""
        corners = self.box_head_type.points_to_corners(predictions.points)
        centers, widths, heights, angles = point_sets.compute_rectangle_parameters(corners)
        roi_sizes = ROI_SCALE_FACTOR * widths, ROI_SCALE_FACTOR * heights
        rois = point_sets.build_rectangles(centers, *roi_sizes, angles)
        roi_features = extract_rotated_roi_features(self.narrow(feature_map), rois, stride)
        residuals = self.corrections(roi_features.flatten(2)).float()
        du, dv, dw, dh, da = (0.1 * residuals[..., -5:].clamp(-20, 20)).unbind(-1)
        first, second, _, last = corners.unbind(-2)
        centers = centers + du[..., None] * (second - first) + dv[..., None] * (last - first)
        corners = point_sets.build_rectangles(centers, widths * dw.exp(), heights * dh.exp(), angles + da)
        logits = predictions.logits + residuals[..., :-5]
        return Predictions(logits, self.box_head_type.corners_to_points(corners))
