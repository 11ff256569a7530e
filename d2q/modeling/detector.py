"""The detector: backbone, neck, encoder, query generator and decoder."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from d2q.errors import UserError
from d2q.modeling.backbones import TimmBackbone
from d2q.modeling.convolutions import ConvFactory, fuse_conv_layers, has_only_local_layers
from d2q.modeling.decoder_base import Decoder, Predictions, compute_query_counts
from d2q.modeling.encoder import DeformableEncoder
from d2q.modeling.heading import roll_front_edge_first
from d2q.modeling.heads import BoxHead
from d2q.modeling.layers import AttentionSpec
from d2q.modeling.neck import Neck
from d2q.modeling.oriented_decoder.decoder import OrientedDecoder
from d2q.modeling.oriented_decoder.proposals import ProposalHead, Proposals
from d2q.modeling.point_decoder.decoder import PointDecoder
from d2q.modeling.point_decoder.denoising import DenoisingQueries
from d2q.modeling.point_decoder.heads import AngleHead, PointsHead
from d2q.modeling.point_decoder.queries import LearnedQueries, TwoStageQueries
from d2q.modeling.rcnn_head import RcnnHead
from d2q.modeling.targets import Targets
from d2q.modeling.tokens import TokenGrid, gather_batched


class DetectorOutputs(NamedTuple):
    """The predictions of every stage, which are the criterion's input."""

    encoder_outputs: list[Predictions]  # one in two-stage training of the point decoder, else empty
    decoded: list[Predictions]  # one per decoder layer
    denoising_outputs: list[Predictions]  # one per decoder layer, or empty
    denoising: DenoisingQueries | None
    box_head: type[BoxHead]
    image_size: int  # the longer side, px
    proposals: Proposals | None = None  # the oriented decoder's dense proposals
    heading_vectors: Tensor | None = None  # [B, N, 2], of the last decoder layer


class OrientedDETR(nn.Module):
    """D²Q-DETR. The defaults are the paper's; `projects/D2QDETR/README.md` explains each one.

    `width` is the embedding dimension, `hidden` the feed-forward dimension, and `strides` are in pixels.
    `points_head`, `decoupled` and `dynamic` enable three of the paper's four components; label re-assignment
    is an option of `SetCriterion`. With `dynamic`, the query count decays by Eq. 1 from `first_queries` (by
    default `2 * last_queries`) towards `last_queries`; otherwise every layer has `first_queries`.
    `rcnn_head` adds a second-stage head and freezes all other parameters.

    `own_axes` selects the oriented decoder, which attends in box-local frames and trains its proposals by
    one-to-many assignment. In training it starts from at most `training_queries` queries.
    `translation_invariant` removes the encoder's absolute position embedding and normalizes the neck per
    pixel. With both, a network that was trained on small crops can predict on large tiles.

    `has_heading` adds a head that finds each object's front edge. Like `classes`, it follows from the model
    metadata, so it is not in `init_kwargs`.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    queries: nn.Module  # the query generator
    decoder: Decoder

    def __init__(
        self,
        backbone: Any,
        classes: int,
        has_heading: bool = False,
        *,
        strides: Sequence[int] = (8, 16, 32, 64),
        fpn: bool = False,
        separable_fpn: bool = False,
        width: int = 256,
        hidden: int = 1024,
        heads: int = 8,
        sampling_points: int = 4,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        points_head: bool = True,
        decoupled: bool = True,
        dynamic: bool = True,
        first_queries: int | None = None,
        last_queries: int = 1000,
        query_decay: float = 0.5,
        two_stage: bool = True,
        denoising_pairs: int = 0,
        denoising_noise: float = 0.4,
        rcnn_head: bool = False,
        own_axes: bool = False,
        training_queries: int | None = None,
        translation_invariant: bool = False,
        pixel_mean: Sequence[float] = (123.675, 116.28, 103.53),
        pixel_std: Sequence[float] = (58.395, 57.12, 57.375),
    ) -> None:
        super().__init__()
        # Model files store these keys, in this order.
        self.init_kwargs: dict[str, Any] = dict(
            strides=list(strides),
            fpn=fpn,
            separable_fpn=separable_fpn,
            width=width,
            hidden=hidden,
            heads=heads,
            sampling_points=sampling_points,
            encoder_layers=encoder_layers,
            decoder_layers=decoder_layers,
            points_head=points_head,
            decoupled=decoupled,
            dynamic=dynamic,
            first_queries=first_queries,
            last_queries=last_queries,
            query_decay=query_decay,
            two_stage=two_stage,
            denoising_pairs=denoising_pairs,
            denoising_noise=denoising_noise,
            rcnn_head=rcnn_head,
            own_axes=own_axes,
            training_queries=training_queries,
            translation_invariant=translation_invariant,
            pixel_mean=list(pixel_mean),
            pixel_std=list(pixel_std),
        )
        first_queries = first_queries or 2 * last_queries
        if width % (8 * heads):
            raise UserError(f"width ({width}) must be a multiple of 8 * heads ({8 * heads})")
        if dynamic and first_queries < last_queries:
            raise UserError(f"first_queries ({first_queries}) cannot be below last_queries ({last_queries})")
        if own_axes and not (points_head and two_stage and not denoising_pairs):
            raise UserError(
                "model.own_axes requires points_head=True, two_stage=True and denoising_pairs=0, got "
                f"{points_head=}, {two_stage=} and {denoising_pairs=}; set model.own_axes=false to use those"
            )
        if has_heading and (rcnn_head or not own_axes):
            raise UserError(
                "data.heading requires model.own_axes=true and model.rcnn_head=false, "
                f"got {own_axes=} and {rcnn_head=}"
            )
        self.strides = list(strides)
        self.reference_tile_size: int | None = None  # px; see `compute_query_count`
        for name, values in (("pixel_mean", pixel_mean), ("pixel_std", pixel_std)):
            channel_values = islice(cycle(values), getattr(backbone, "input_channels", len(values)))
            self.register_buffer(name, torch.tensor(list(channel_values)), persistent=False)

        self.backbone = backbone
        default_factory = ConvFactory("layer" if translation_invariant else "group")
        conv_factory = getattr(backbone, "conv_factory", default_factory)
        self.neck = Neck(backbone.output_shape(), self.strides, width, fpn, separable_fpn, conv_factory)
        spec = AttentionSpec(width, hidden, heads, len(strides), sampling_points)
        self.encoder = DeformableEncoder(spec, encoder_layers, absolute_positions=not translation_invariant)
        final_count = last_queries if dynamic else first_queries
        query_counts = compute_query_counts(first_queries, final_count, query_decay, decoder_layers)
        if own_axes:
            self.training_queries = min(training_queries or first_queries, first_queries)
            self.queries = ProposalHead(width, classes)
            self.decoder = OrientedDecoder(spec, query_counts, classes, decoupled, has_heading)
        else:
            self.training_queries = first_queries
            head_type = PointsHead if points_head else AngleHead
            if two_stage:
                self.queries = TwoStageQueries(width, classes, head_type)
            else:
                self.queries = LearnedQueries(width, first_queries, head_type)
            self.decoder = PointDecoder(
                spec, query_counts, classes, decoupled, head_type, denoising_pairs, denoising_noise
            )
        self.box_head = self.decoder.box_head_type
        if rcnn_head:
            self.requires_grad_(False)
        self.rcnn_head = RcnnHead(width, classes, self.box_head) if rcnn_head else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Detect objects in `images` `[B, H, W, channels]`, with values 0 to 255 and H, W multiples of 32.

        Returns corners `[B, N, 4, 2]`, scores `[B, N]`, labels `[B, N]` and points `[B, N, K, 2]`, in pixels
        and by descending score. N is the last layer's query count. With `has_heading`, the edge from a box's
        first corner to its second is the front.
        """
        outputs = self.compute_outputs(images)
        logits, points = outputs.decoded[-1]
        _, query_count, num_classes = logits.shape
        top_logits, indices = logits.flatten(1).topk(query_count, dim=1)
        query_indices = indices // num_classes
        points = gather_batched(points, query_indices)
        corners = self.box_head.points_to_corners(points)
        if outputs.heading_vectors is not None:
            corners = roll_front_edge_first(corners, gather_batched(outputs.heading_vectors, query_indices))
        return corners, top_logits.sigmoid(), indices % num_classes, points

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.rcnn_head:  # freeze the detector's BatchNorm statistics too
            self.backbone.eval()
            self.neck.eval()
        return self

    def fuse_batch_norms(self) -> None:
        """Fuse BatchNorm layers into their convolutions. The network cannot be trained afterwards."""
        if isinstance(self.backbone, TimmBackbone):
            self.backbone.fuse_batch_norms()
        fuse_conv_layers(self)

    @property
    def is_translation_invariant(self) -> bool:
        """Whether detections depend on neither their position in the input nor the input's size."""
        return (
            type(self.decoder) is OrientedDecoder
            and not (self.encoder.layers and self.encoder.absolute_positions)
            and has_only_local_layers(self.backbone)
            and has_only_local_layers(self.neck)
        )

    def scale_queries_with_area(self, tile_size: int) -> bool:
        """Set `reference_tile_size` if the network is translation-invariant, and return whether it is."""
        self.reference_tile_size = tile_size if self.is_translation_invariant else None
        return self.reference_tile_size is not None

    def compute_query_count(self, height: int, width: int) -> int:
        """The first decoder layer's query count for an input of `height` x `width` px.

        If `reference_tile_size` is set, the configured count is that of a square tile of this side, and the
        count in evaluation mode is proportional to the input's area, rounded up.
        """
        if self.training:
            return self.training_queries
        if self.reference_tile_size is None:
            return self.decoder.query_counts[0]
        # In cells of 32 px, so that the product stays small in a runtime with 32-bit shape arithmetic.
        cell_count, reference_count = (height // 32) * (width // 32), (self.reference_tile_size // 32) ** 2
        return (self.decoder.query_counts[0] * cell_count + reference_count - 1) // reference_count

    def get_compilable_modules(self) -> list[nn.Module]:
        """The submodules that benefit from `torch.compile`."""
        return [self.backbone, self.neck, *self.encoder.layers, *self.decoder.layers]

    def compute_outputs(self, images: Tensor, targets: Targets | None = None) -> DetectorOutputs:
        """Every stage's predictions for `images`, as in `forward`. `targets` only seed denoising queries."""
        # TensorRT allows only a cast on a uint8 input, so even the shape is read from its result.
        pixels = images.to(self.pixel_mean.dtype, memory_format=torch.contiguous_format, copy=True)
        shape = pixels.shape
        # Normalize whole rows: broadcasting over a last dimension of 3 is ten times slower on a CPU.
        mean, std = self.pixel_mean.repeat(shape[2]), self.pixel_std.repeat(shape[2])
        pixels = pixels.flatten(2).sub_(mean).div_(std).view(shape)
        feature_maps = self.neck(self.backbone(pixels.permute(0, 3, 1, 2)))
        shapes = [(level.shape[2], level.shape[3]) for level in feature_maps]
        grid = TokenGrid(shapes, self.strides, images.device)
        tokens = self.encoder(feature_maps, grid)
        query_count = self.compute_query_count(shape[1], shape[2])
        queries, encoder_outputs, proposals = self.queries(tokens, grid, query_count)
        targets = None if self.rcnn_head else targets  # a frozen decoder needs no denoising
        decoded, denoising_outputs, denoising, heading_vectors = self.decoder(queries, tokens, grid, targets)
        if self.rcnn_head:
            height, width = grid.shapes[0]
            finest_map = tokens[:, : height * width].mT.unflatten(2, (height, width))
            decoded = [self.rcnn_head(decoded[-1], finest_map, self.strides[0])]
            encoder_outputs, proposals = [], None
        image_size = max(images.shape[1:3])
        return DetectorOutputs(
            encoder_outputs,
            decoded,
            denoising_outputs,
            denoising,
            self.box_head,
            image_size,
            proposals,
            heading_vectors,
        )
