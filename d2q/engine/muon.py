"""Muon (Jordan et al., 2024) for matrices and convolution kernels, and AdamW for the rest."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.AdamW):
    """Applies Muon to groups with `orthogonal=True`, and AdamW to the others.

    Muon's momentum is `betas[0]`, and its update RMS matches AdamW's (Liu et al., 2025). `torch.optim.Muon`
    supports no convolution kernels and needs a host sync to skip a step. Here, Muon groups pass through fused
    AdamW at an LR of 0, which unscales their gradients and updates their momentum.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.05,
        eps: float = 1e-8,
        iterations: int = 3,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, fused=True)
        self.iterations = iterations

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        orthogonal_groups = [(group, group["lr"]) for group in self.param_groups if group.get("orthogonal")]
        for group, _ in orthogonal_groups:
            group["lr"] = 0.0
        super().step()
        for group, lr in orthogonal_groups:
            group["lr"] = lr
            self._step_matrices(group, lr, rms=0.2)

    def _step_matrices(self, group: dict[str, Any], lr: float, rms: float | None) -> None:
        """Apply an update with an RMS of about `rms * lr` or, if `rms` is None, singular values of `lr`."""
        weights_by_shape, found_inf = defaultdict(list), getattr(self, "found_inf", None)
        for weight in group["params"]:
            weights_by_shape[weight.shape].append(weight)
        for shape, weights in weights_by_shape.items():
            gradients = torch.stack([weight.grad for weight in weights])
            momenta = torch.stack([self.state[weight]["exp_avg"] for weight in weights])
            nesterov_momenta = gradients.lerp_(momenta, group["betas"][0])
            updates = orthogonalize_matrices(nesterov_momenta.flatten(2), self.iterations)
            scale = rms * math.sqrt(max(updates.shape[1:])) if rms else 1
            decay = torch.stack(weights).mul_(group["weight_decay"])
            updates = decay.add_(updates.reshape(-1, *shape), alpha=scale)
            if found_inf is not None:
                updates = torch.where(found_inf > 0, 0, updates)
            torch._foreach_add_(weights, updates.unbind(), alpha=-lr)


class ConvMuon(Muon):
    """D²Former's optimizer: Muon on convolution kernels at `kernel_lr_factor * lr`, AdamW on the rest."""

    def __init__(
        self, params: Any, lr: float, kernel_lr_factor: float = 4.0, weight_decay: float = 0.02
    ) -> None:
        parameters = list(params)
        kernels = [parameter for parameter in parameters if _is_conv_kernel(parameter)]
        non_kernels = [parameter for parameter in parameters if not _is_conv_kernel(parameter)]
        groups = [{"params": non_kernels}, {"params": kernels, "lr": 0.0, "betas": (0.95, 0.99)}]
        super().__init__(groups, lr, weight_decay=weight_decay, iterations=5)
        self.kernel_lr_factor = kernel_lr_factor

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        super().step()
        adamw_group, kernel_group = self.param_groups
        self._step_matrices(kernel_group, adamw_group["lr"] * self.kernel_lr_factor, rms=None)


def all_parameters(model: nn.Module) -> list[nn.Parameter]:
    return list(model.parameters())


def orthogonalize_matrices(matrices: Tensor, iterations: int = 5) -> Tensor:
    """Move the singular values of `matrices` `[..., m, n]` toward 1 by Newton-Schulz iteration.

    It iterates on the `min(m, n)`-square Gram matrix, so few products are as large as the input.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize_matrices(matrices.mT, iterations).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    batch = matrices.reshape(-1, *matrices.shape[-2:])
    batch = batch / (torch.linalg.matrix_norm(batch, keepdim=True) + 1e-20)
    # Rounding error in the Gram matrix grows 12x per iteration, so it is recomputed every three.
    for iteration in range(0, iterations, 3):
        gram, product = batch @ batch.mT, None
        # The Gram matrix's norm bounds the largest singular value more tightly than the input's norm.
        bound = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-20 if iteration == 0 else gram.new_ones(())
        gram = gram / bound
        for remaining in reversed(range(min(3, iterations - iteration))):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            gram = factor @ gram @ factor if remaining else gram
        batch = (product / bound.sqrt()) @ batch
    return batch.view(matrices.shape)


def _is_conv_kernel(parameter: Tensor) -> bool:
    return parameter.dim() == 4 and parameter.shape[-1] > 1 and len(parameter) >= 16
