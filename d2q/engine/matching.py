"""D²Former as a Detectron2 meta-architecture, and its evaluator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from torch import Tensor

from d2q.engine.training.meta_arch import Batch, BatchedInputs, MetaArch
from d2q.errors import UserError
from d2q.keypoints.features import Extractor, LearnedExtractor, OrbExtractor, SiftExtractor
from d2q.keypoints.losses import KeypointLosses
from d2q.keypoints.matcher import save_matcher
from d2q.keypoints.network import D2Former
from d2q.keypoints.pairs.metrics import PairMetrics, evaluate_pair, summarize_metrics

BASELINES: dict[str, Callable[[], Extractor]] = {
    "sift": SiftExtractor,
    # Without its contrast threshold, SIFT reaches its keypoint limit on dark and blurred images too.
    "sift-all": lambda: SiftExtractor(contrast_threshold=0),
    "orb": OrbExtractor,
}


class KeypointModel(MetaArch):
    """Trains on the dicts of `PairMapper`. In evaluation mode, returns `{"extractor": ...}` per input.

    It returns the extractor instead of keypoints, because alignment runs it again on warped views.
    """

    def __init__(self, network: D2Former, losses: KeypointLosses) -> None:
        super().__init__()
        self.network, self.losses = network, losses

    def collate_inputs(self, inputs: BatchedInputs) -> Batch:
        keys = ("images", "targets", "visible")
        return {key: torch.stack([pair[key] for pair in inputs]) for key in keys}

    def compute_loss_sums(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        # From [pairs, 2, ...] to all the first views, then all the second views.
        batch = {key: views.transpose(0, 1).flatten(0, 1) for key, views in batch.items()}
        losses = self.losses(self.network(batch["images"]), batch["targets"], batch["visible"])
        return losses, batch["targets"].new_full((), len(batch["images"]) // 2)

    def inference(self, inputs: BatchedInputs) -> BatchedInputs:
        return [{"extractor": LearnedExtractor(self.network)}] * len(inputs)

    def save_model_file(self, path: Path) -> None:
        save_matcher(path, self.network)


class MatchingEvaluator(DatasetEvaluator):
    """Returns `{"<method>/<group>": {metric: percent}}` for "d2former" and each of the `baselines`."""

    def __init__(self, baselines: Sequence[str] = (), with_alignment: bool = False) -> None:
        if unknown := set(baselines) - set(BASELINES):
            raise UserError(f"baselines must be among {', '.join(BASELINES)}, not {min(unknown)}")
        self.baselines = {name: BASELINES[name]() for name in baselines}
        self.with_alignment = with_alignment
        self.reset()

    def reset(self) -> None:
        self.pair_metrics: list[tuple[str, PairMetrics]] = []

    @torch.autocast("cuda", enabled=False)  # always compare descriptors in fp32
    def process(self, inputs: BatchedInputs, outputs: BatchedInputs) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            for method, extract in {"d2former": output["extractor"], **self.baselines}.items():
                metrics = evaluate_pair(extract, sample["pair"], self.with_alignment)
                self.pair_metrics.append((method, metrics))

    def evaluate(self) -> dict[str, dict[str, float]]:
        by_method = defaultdict(list)
        for rank_metrics in comm.gather(self.pair_metrics):
            for method, metric_values in rank_metrics:
                by_method[method].append(metric_values)
        return {
            f"{method}/{group}": metrics
            for method, pair_metrics in by_method.items()
            for group, metrics in summarize_metrics(pair_metrics).items()
        }
