"""One training step, without host-device synchronization."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.utils import comm
from torch import Tensor, distributed

from d2q.engine.training.meta_arch import Batch, MetaArch
from d2q.errors import UserError
from d2q.runtime.compilation import CompiledFunction, NamedTensors, TensorFunction, format_compile_error
from d2q.runtime.devices import autocast, is_out_of_memory

logger = logging.getLogger(__name__)

MAX_CPU_IMAGE_ELEMENTS = 3 << 20  # per micro-batch; a host out-of-memory kill cannot be caught
MAX_LOSS_COUNT = 15
FP16_INITIAL_LOSS_SCALE, FP16_LOSS_SCALE_GROWTH = 4096.0, 2 ** (1 / 2000)


class TrainingStep:
    """Accumulates gradients over micro-batches, all-reduces and clips them, and steps if they are finite.

    The gradients, the loss normalizer and the losses share one flat buffer. A step therefore has exactly one
    collective, regardless of a rank's batch contents and micro-batch count.
    """

    def __init__(
        self,
        model: MetaArch,
        optimizer: torch.optim.Optimizer,
        clip_norm: float | None = None,
        dtype: torch.dtype | None = None,
        micro_batch_size: int | None = None,
        compiled: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.model, self.optimizer, self.dtype = model, optimizer, dtype
        self.clip_norm, self.micro_batch_size = clip_norm, micro_batch_size
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        sizes = [-(-parameter.numel() // 4) * 4 for parameter in parameters]  # 16-byte aligned
        self.buffer = torch.zeros(sum(sizes) + 1 + MAX_LOSS_COUNT, device=model.device)
        self.gradients, self.loss_totals = self.buffer[: sum(sizes)], self.buffer[sum(sizes) :]
        for parameter, gradient in zip(parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = gradient.as_strided(parameter.shape, parameter.stride())
        self.loss_scale = torch.full((), FP16_INITIAL_LOSS_SCALE, device=model.device)
        self.loss_names: list[str] = []
        # Elements per sample -> micro-batch size, recorded after an out-of-memory error.
        self.micro_batch_limits: dict[int, int] = {}
        modules = model.get_compilable_modules() if compiled else []
        self.compiled_function: CompiledFunction | None = None
        if modules or cuda_graphs:
            self.compiled_function = CompiledFunction(self._accumulate_gradients, model, modules, cuda_graphs)
        self.is_compilation_verified = False

    def __call__(self, batch: Batch) -> Tensor:
        """Return `[1 + len(loss_names)]`: the gradient norm (non-finite if skipped), then the losses."""
        if not self.is_compilation_verified:
            self._verify_compiled_function(batch)
        self._retry_on_out_of_memory(batch, partial(self._compute_gradients, batch))
        if comm.get_world_size() > 1:
            distributed.all_reduce(self.buffer)
        normalizer = self.loss_totals[0].clamp(min=1)
        losses = self.loss_totals[1 : 1 + len(self.loss_names)] / normalizer
        norm = torch.linalg.vector_norm(self.gradients) / normalizer + 0 * losses.sum()
        divisor = normalizer * (norm / self.clip_norm).clamp(min=1) if self.clip_norm else normalizer
        self._step_optimizer(divisor, is_nonfinite=~norm.isfinite())
        return torch.cat([norm[None], losses])

    def _verify_compiled_function(self, batch: Batch) -> None:
        """Fall back to eager mode unless compiled losses and gradients match eager ones on every rank."""
        self.is_compilation_verified, compiled = True, self.compiled_function
        if not all(comm.all_gather(compiled is not None)) or compiled is None:  # GPUs may differ by rank
            return self._fall_back_to_eager("another rank runs in eager mode") if compiled else None

        def compute_outputs(size: int, accumulate: TensorFunction) -> NamedTensors:
            self._accumulate_micro_batches(_slice_batch(batch, 0, size), size, accumulate)
            outputs = dict(zip(self.loss_names, self.loss_totals[1:].clone(), strict=False))
            for name, parameter in self.model.named_parameters():
                if parameter.grad is not None:
                    outputs[f"the gradient of {name}"] = parameter.grad.clone()
            return outputs

        local_mismatch = self._retry_on_out_of_memory(
            batch, lambda size: compiled.find_mismatch(partial(compute_outputs, size), self.dtype)
        )
        if mismatch := next(filter(None, comm.all_gather(local_mismatch)), ""):
            self._fall_back_to_eager(mismatch)
        else:
            logger.info("The compiled step matches the eager step's losses and gradients")

    def _fall_back_to_eager(self, reason: str) -> None:
        logger.warning("Training in eager mode, because the fast path failed: %s", reason)
        self.compiled_function = None

    def _retry_on_out_of_memory[Result](self, batch: Batch, function: Callable[[int], Result]) -> Result:
        """Call `function(micro_batch_size)`, halving the size after each out-of-memory error.

        The reduced size also applies to later batches with at least as many elements per sample.
        """
        images = batch["images"]
        element_count = sum(tensor.numel() for tensor in batch.values()) // len(images)
        size = self.micro_batch_size or len(images)
        if self.micro_batch_size is None and self.model.device.type == "cpu":
            size = math.ceil(len(images) / math.ceil(images.numel() / MAX_CPU_IMAGE_ELEMENTS))
        limits = (limit for count, limit in self.micro_batch_limits.items() if count <= element_count)
        size = min(size, len(images), *limits)
        while True:
            try:
                return function(size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if size == 1:
                raise UserError(
                    "out of memory with a micro-batch size of 1. Lower data.largest_tile or "
                    "model.last_queries, set model.backbone.checkpointing=true, or use a smaller config."
                )
            size = self.micro_batch_limits[element_count] = (size + 1) // 2
            logger.info("Out of memory; using a micro-batch size of %d for batches this large", size)

    def _compute_gradients(self, batch: Batch, size: int) -> None:
        if self.compiled_function:
            try:
                return self._accumulate_micro_batches(batch, size, self.compiled_function)
            except RuntimeError as error:  # a new input shape triggers compilation
                if is_out_of_memory(error):
                    raise
                self._fall_back_to_eager(format_compile_error(error))
        self._accumulate_micro_batches(batch, size, self._accumulate_gradients)

    def _accumulate_micro_batches(self, batch: Batch, size: int, accumulate: TensorFunction) -> None:
        self.buffer.zero_()
        for start in range(0, len(batch["images"]), size):
            accumulate(**self.model.move_to_device(_slice_batch(batch, start, start + size)))

    def _accumulate_gradients(self, **batch: Tensor) -> None:
        with autocast(self.model.device, self.dtype):
            loss_sums, normalizer = self.model.compute_loss_sums(batch)
        self.loss_names = list(loss_sums)
        losses = torch.stack(list(loss_sums.values())).float()
        if self.dtype == torch.float16:
            # Normalize before the backward pass, or fp16 would overflow on tiles with many objects.
            factor = self.loss_scale / normalizer.clamp(min=1)
            self.gradients *= factor
            (losses.sum() * factor).backward()
            self.gradients /= factor
        else:
            losses.sum().backward()
        self.loss_totals[: 1 + len(losses)] += torch.cat([normalizer.reshape(1).float(), losses.detach()])

    def _step_optimizer(self, divisor: Tensor, is_nonfinite: Tensor) -> None:
        optimizer: Any = self.optimizer
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            # A fused optimizer unscales and skips inside its kernel, as it does for a GradScaler.
            optimizer.grad_scale, optimizer.found_inf = divisor, is_nonfinite.float()
            optimizer.step()
        elif not is_nonfinite:
            self.gradients /= divisor
            optimizer.step()
        if self.dtype == torch.float16:
            self.loss_scale *= torch.where(is_nonfinite, 0.5, FP16_LOSS_SCALE_GROWTH)


def _slice_batch(batch: Batch, start: int, end: int) -> Batch:
    return {name: tensor[start:end] for name, tensor in batch.items()}
