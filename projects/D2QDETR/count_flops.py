#!/usr/bin/env python
"""Count Table 3's FLOPs with fvcore, on a 1024 px tile. A multiply-add is one, as in the paper."""

import torch
from detectron2.config import instantiate

from d2q.engine import get_config

PAPER_GFLOPS = {
    "ablation_1_angle": 194.52,
    "ablation_2_points": 194.60,
    "ablation_3_decoupled": 211.44,
    "ablation_4_reassigned": 211.44,
    "ablation_5_dynamic": 197.63,
}


def count_attention_flops(inputs: list, _: list) -> int:
    """The two matrix products of `scaled_dot_product_attention`, for which fvcore has no handler."""
    batch_size, num_heads, query_count, head_dim = inputs[0].type().sizes()
    key_count = inputs[1].type().sizes()[2]
    return 2 * batch_size * num_heads * query_count * key_count * head_dim


def count_gflops(name: str) -> float:
    from fvcore.nn import FlopCountAnalysis  # under PyTorch 2.16 it imports only after d2q.engine

    config = get_config(f"D2QDETR/{name}.py")
    config.model.backbone.update(pretrained=False, norm="frozen")
    network = instantiate(config.model).network.eval().requires_grad_(False)
    analysis = FlopCountAnalysis(network, torch.zeros(1, 1024, 1024, 3))
    analysis.set_op_handle("aten::scaled_dot_product_attention", count_attention_flops)
    return analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).total() / 1e9


def main() -> None:
    print(f"{'config':24}{'GFLOPs':>8}{'delta':>8}{'paper':>10}{'delta':>8}")
    previous = None
    for name, reported in PAPER_GFLOPS.items():
        measured = count_gflops(name)
        deltas = (
            (f"{measured - previous[0]:+.2f}", f"{reported - previous[1]:+.2f}") if previous else ("", "")
        )
        print(f"{name:24}{measured:8.2f}{deltas[0]:>8}{reported:10.2f}{deltas[1]:>8}", flush=True)
        previous = measured, reported


if __name__ == "__main__":
    main()
