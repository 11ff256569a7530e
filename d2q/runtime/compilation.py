"""`torch.compile` and CUDA graphs, with a numerical check against eager execution."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from d2q.ops.toolchain import configure_toolchain_environment
from d2q.runtime.devices import is_out_of_memory

TensorFunction = Callable[..., Any]
NamedTensors = dict[str, Tensor]
# Runs one batch through the function, and returns copies of the results to compare.
BatchRunner = Callable[[TensorFunction], NamedTensors]

WARMUP_CALL_COUNT = 2  # per shape before capture, so that compilation and lazy initialization are complete
# This fusion has produced wrong LayerNorm gradients (pytorch/pytorch 190796, 193061).
INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
# Each query count and micro-batch size needs a graph. Dynamo's default falls back to eager after 8.
RECOMPILE_LIMIT = 256
ROUNDING_ERROR_FACTOR, RELATIVE_TOLERANCE = 4.0, 0.02


class CudaGraphRunner:
    """Calls `function(**tensors)` by replaying one captured CUDA graph per combination of input shapes.

    `function` must not synchronize with the host. The next call overwrites the returned tensors.
    """

    def __init__(self, function: TensorFunction, device: torch.device) -> None:
        self.function = function
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.call_counts: Counter[Any] = Counter()
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, NamedTensors, Any]] = {}

    def __call__(self, **tensors: Tensor) -> Any:
        with torch.cuda.device(self.stream.device):
            return self._run_function(tensors)

    def _run_function(self, tensors: NamedTensors) -> Any:
        shapes = tuple(tensor.shape for tensor in tensors.values())
        self.call_counts[shapes] += 1
        if self.call_counts[shapes] <= WARMUP_CALL_COUNT:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = self.function(**tensors)
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if shapes not in self.graphs:
            graph, inputs = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in tensors.items()}
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                self.graphs[shapes] = graph, inputs, self.function(**inputs)
        graph, inputs, outputs = self.graphs[shapes]
        for name, tensor in tensors.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return outputs


class CompiledFunction:
    """Calls `function(**tensors)` with `model`'s submodules `blocks` compiled, optionally as a CUDA graph.

    Compiling per block lets identical layers share a graph. `model` is only patched during a call.
    """

    def __init__(
        self, function: TensorFunction, model: nn.Module, blocks: Sequence[nn.Module], cuda_graphs: bool
    ) -> None:
        configure_toolchain_environment()
        self.eager_function, self.model, self.device = function, model, next(model.parameters()).device
        self.compiled_forwards = {
            block: torch.compile(block.forward, options=INDUCTOR_OPTIONS) for block in blocks
        }
        self.graph_runner = CudaGraphRunner(self._run_compiled, self.device) if cuda_graphs else None

    def __call__(self, **tensors: Tensor) -> Any:
        return (self.graph_runner or self._run_compiled)(**tensors)

    def _run_compiled(self, **tensors: Tensor) -> Any:
        with ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT))
            for block, forward in self.compiled_forwards.items():
                block.forward = forward
                stack.callback(delattr, block, "forward")
            return self.eager_function(**tensors)

    def find_mismatch(self, run_batch: BatchRunner, dtype: torch.dtype | None) -> str:
        """Describe an error or a mismatch with eager execution in `dtype`, or return "". Restores the model.

        The tolerance on a result's L2 distance is `RELATIVE_TOLERANCE` times its norm, plus
        `ROUNDING_ERROR_FACTOR` times the distance that perturbing the weights by `dtype`'s epsilon causes.
        """
        epsilon = torch.finfo(dtype or torch.float16).eps  # fp32 may run as TF32, which has fp16's mantissa
        try:
            with _perturb_weights(self.model, 0.0):
                outputs: list[Tensor] = []
                expected = self._run_with_fixed_outputs(run_batch, self.eager_function, outputs)
                # Perturb only the blocks, since only their outputs are fixed.
                with _perturb_weights(nn.ModuleList(self.compiled_forwards or [self.model]), epsilon):
                    perturbed = self._run_with_fixed_outputs(run_batch, self.eager_function, outputs)
                rounding_errors = {
                    name: _compute_l2_distance(perturbed[name], expected[name]) for name in expected
                }
                actual = self._run_with_fixed_outputs(run_batch, self._run_compiled, outputs)
                mismatch = _describe_mismatch(actual, expected, rounding_errors)
                if mismatch or not self.graph_runner:
                    return mismatch
                for _ in range(WARMUP_CALL_COUNT + 2):
                    actual = self._run_seeded(run_batch, self.graph_runner)
                return _describe_mismatch(
                    actual, self._run_seeded(run_batch, self._run_compiled), rounding_errors
                )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return format_compile_error(error)

    def _run_seeded(self, run_batch: BatchRunner, function: TensorFunction) -> NamedTensors:
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            return run_batch(function)

    def _run_with_fixed_outputs(
        self, run_batch: BatchRunner, function: TensorFunction, fixed_outputs: list[Tensor]
    ) -> NamedTensors:
        """Return the blocks' outputs and `run_batch`'s results. The first call fills `fixed_outputs`.

        Later calls continue from those after each block, so that a near tie cannot change the top-k queries.
        """
        names = {module: name for name, module in self.model.named_modules()}
        block_outputs: NamedTensors = {}

        def replace_output(block: nn.Module, _: Any, output: Any) -> None:
            for tensor in tree_leaves(output):
                index = len(block_outputs)
                snapshot = block_outputs[f"output {index}, of {names[block]},"] = tensor.detach().clone()
                if index == len(fixed_outputs):
                    fixed_outputs.append(snapshot)
                tensor.data.copy_(fixed_outputs[index])

        with ExitStack() as stack:
            for block in self.compiled_forwards:
                stack.enter_context(block.register_forward_hook(replace_output))
            results = self._run_seeded(run_batch, function)
        return block_outputs | results


def format_compile_error(error: Exception) -> str:
    """Format a compilation or graph capture error as one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextmanager
def _perturb_weights(model: nn.Module, epsilon: float) -> Iterator[None]:
    """Temporarily add a relative error of up to `epsilon` to each weight. Buffers are restored on exit too.

    All-zero weights get small random values, since they would zero the gradients of the preceding layers.
    """
    originals = [(tensor.data, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    generator = torch.Generator().manual_seed(0)
    for weight in (parameter.data for parameter in model.parameters()):
        noise = (2 * torch.rand(weight.shape, generator=generator) - 1).to(weight.device)
        weight.copy_(weight * (1 + epsilon * noise) if weight.any() else 0.01 * noise)
    try:
        yield
    finally:
        for tensor, original in originals:
            tensor.copy_(original)


def _compute_l2_distance(first: Tensor, second: Tensor) -> float:
    return float((first.double() - second.double()).norm())


def _describe_mismatch(
    actual: NamedTensors, expected: NamedTensors, rounding_errors: dict[str, float]
) -> str:
    for name, value in expected.items():
        norm, distance = float(value.double().norm()), _compute_l2_distance(actual[name], value)
        tolerance = ROUNDING_ERROR_FACTOR * rounding_errors[name] + RELATIVE_TOLERANCE * norm + 1e-6
        if value.isfinite().all() and not distance <= tolerance:  # true for a NaN distance
            return f"{name} has a relative error of {distance / max(norm, 1e-30):.0%}"
    return ""
