"""Compiled steps and CUDA graph replay must match eager execution."""

import copy
import re
from contextlib import ExitStack

import pytest
import torch
from detectron2.config import instantiate
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed

from d2q import Detector
from d2q.engine import D2QDETR, get_config
from d2q.engine.runner import build_optimizer
from d2q.engine.training.step import TrainingStep
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.runtime.compilation import CompiledFunction

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
parametrize_decoders = pytest.mark.parametrize("config", ["default", "paper"], indirect=True)


@pytest.fixture
def config(request, make_job, tmp_path):
    paper_overrides = (
        "model.own_axes=false model.denoising_pairs=4 model.denoising_noise=0 model.criterion.l1_weight=5"
    )
    overrides = paper_overrides.split() if getattr(request, "param", "") == "paper" else []
    return make_job(tmp_path, *overrides, "model.encoder_layers=1", "optimizer.lr=0").config


@pytest.fixture
def batches(config):
    """Batches of real tiles, with object counts from 0 to 3,000."""
    batch = next(iter(instantiate(config.dataloader.train)))[:2]
    instances = max((sample["instances"] for sample in batch), key=len)
    index_lists = [torch.arange(count) % len(instances) for count in (0, 3000, 5, 0, 3000, 5, 0, 3000)]
    return [[batch[0] | {"instances": instances[indices]}, batch[1]] for indices in index_lists]


def build_perturbed_model(config):
    """Perturb the initial weights, at which bilinear sampling is not differentiable."""
    torch.manual_seed(0)
    model = instantiate(config.model)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return model


def run_steps(config, model, batches, **options):
    step = TrainingStep(model, build_optimizer(config, model), **options)
    return [
        (step(model.collate_inputs(batch)).cpu(), (step.gradients / step.gradients.norm()).cpu())
        for batch in batches
    ]


@pytest.fixture
def set_backend():
    """Set Dynamo's backend, so that CPU tests trace and differentiate without minutes of C++ compilation."""
    torch.compiler.reset()
    with ExitStack() as stack:
        yield lambda compiler: stack.enter_context(torch.compiler.set_stance(force_backend=compiler))


def run_compiled_steps(config, model, batches, **options):
    step = TrainingStep(model, build_optimizer(config, model), **options)
    actual = [
        (step(model.collate_inputs(batch)).cpu(), (step.gradients / step.gradients.norm()).cpu())
        for batch in batches
    ]
    assert step.compiled_function, "the step fell back to eager mode"
    return actual


@parametrize_decoders
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_compiled_steps_match_eager_and_trace_every_custom_op(config, batches, device, set_backend):
    operators = set()

    def record_operators(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    if device == "cpu":
        set_backend(aot_autograd(fw_compiler=record_operators))
    eager_model = build_perturbed_model(config).to(device)
    torch._dynamo.utils.counters.clear()
    actual = run_compiled_steps(config, copy.deepcopy(eager_model), batches[:3], compiled=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert not torch._dynamo.utils.counters["graph_break"]
    torch.testing.assert_close(actual, run_steps(config, eager_model, batches[:3]), atol=1e-3, rtol=1e-3)
    if device == "cpu":
        d2q_operators = {name.split(".")[1] for name in operators if name.startswith("d2q.")}
        assert d2q_operators == {"attention", "attention_backward", "hull_pairwise", "hull_aligned", "assign"}
        assert not [name for name in operators if "grid_sampler" in name]


@needs_gpu
@parametrize_decoders
@pytest.mark.parametrize("compiled", [False, True])
def test_replayed_steps_match_eager(config, batches, compiled):
    eager_model = build_perturbed_model(config).cuda()
    actual = run_compiled_steps(
        config, copy.deepcopy(eager_model), batches, compiled=compiled, cuda_graphs=True
    )
    torch.testing.assert_close(actual, run_steps(config, eager_model, batches), atol=1e-3, rtol=1e-3)


@parametrize_decoders
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_fp16_losses_match_fp32(config, batches, device):
    model = build_perturbed_model(config).to(device)
    ((actual, _),) = run_steps(config, copy.deepcopy(model), batches[2:3], dtype=torch.float16)
    torch.testing.assert_close(actual, run_steps(config, model, batches[2:3])[0][0], atol=0.05, rtol=0.1)


def test_inductor_mix_order_reduction_is_disabled(config, batches, monkeypatch):
    option_values = set()

    def compile_fx(graph, _, config_patches, **__):
        option_values.add(config_patches["triton.mix_order_reduction"])
        return graph

    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    run_compiled_steps(config, build_perturbed_model(config), batches[2:3], compiled=True)
    assert option_values == {False}


def test_a_block_is_compiled_for_more_shapes_than_dynamo_allows(set_backend):
    calls = []
    set_backend(lambda graph, _: lambda *inputs: (calls.append(1), graph(*inputs))[1])
    model = torch.nn.Sequential(ScaleModule())
    compiled_function = CompiledFunction(lambda pixels: model(pixels), model, [model[0]], cuda_graphs=False)
    for dimensions in range(1, 13):
        compiled_function(pixels=torch.ones([2] * dimensions))
    assert len(calls) == 12


class ScaleModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.ones(()))

    def forward(self, pixels):
        return self.factor * pixels


def build_faulty_compiler(operator, output, factor):
    """Return a compiler that multiplies one output of `operator` by `factor`."""

    class Interpreter(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = super().call_function(target, args, kwargs)
            if target is not operator:
                return result
            return [value * factor if index == output else value for index, value in enumerate(result)]

    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Interpreter(graph).run))


def raise_compiler_error(*_):
    raise FileNotFoundError("Cannot find\nptxas")


FAULTS = {
    "a wrong gradient": (
        build_faulty_compiler(torch.ops.aten.native_layer_norm_backward.default, 1, 0.5),
        "norm.weight",
    ),
    "a wrong output": (
        build_faulty_compiler(torch.ops.aten.native_layer_norm.default, 0, 1.2),
        "of .*layers.0, has a relative error",
    ),
    "a wrong decoder": (
        build_faulty_compiler(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, 0, 0.5),
        "of .*decoder",
    ),
    "not a number": (
        build_faulty_compiler(torch.ops.aten.native_layer_norm.default, 0, torch.nan),
        "has a relative error",
    ),
    "no compiler": (raise_compiler_error, "Cannot find ptxas"),
}


@pytest.fixture
def compile_one_layer(monkeypatch):
    """Tracing every block takes several times as long."""
    monkeypatch.setattr(D2QDETR, "get_compilable_modules", lambda model: [model.network.decoder.layers[0]])


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_compilation_logs_one_line_and_falls_back_to_eager(
    config, batches, set_backend, caplog, fault, compile_one_layer
):
    compiler, message = FAULTS[fault]
    set_backend(compiler)
    torch.manual_seed(0)
    model = instantiate(config.model)
    eager_model = copy.deepcopy(model)
    actual = run_steps(config, model, batches[2:3], compiled=True)
    (line,) = [record.message for record in caplog.records if record.name.startswith("d2q")]
    assert re.search(f"in eager mode.*{message}", line) and "\n" not in line
    torch.testing.assert_close(actual, run_steps(config, eager_model, batches[2:3]), atol=0, rtol=0)
    torch.testing.assert_close(model.state_dict(), eager_model.state_dict(), atol=0, rtol=0)


def test_a_shape_that_fails_to_compile_later_does_not_end_the_run(config, batches, set_backend, caplog):
    should_fail_compilation = []
    set_backend(lambda graph, _: raise_compiler_error() if should_fail_compilation else graph)
    model = build_perturbed_model(config)
    step = TrainingStep(model, build_optimizer(config, model), compiled=True)
    step(model.collate_inputs(batches[2]))
    should_fail_compilation.append(True)
    assert (
        step.compiled_function
        and step(model.collate_inputs(batches[1])).isfinite().all()
        and "ptxas" in caplog.text
    )


def test_all_ranks_fall_back_to_eager_together(start_training, tmp_path):
    log = start_training(
        tmp_path, "--num-gpus", "2", "train.compile=true", fault="compiler 1"
    ).wait_for_exit()
    assert log.count("in eager mode") == 1 and "rank 1 has no compiler" in log


@pytest.mark.parametrize("fault", [None, "a wrong output", "no compiler"])
def test_prediction_verifies_the_compiled_network(
    completed_run_directory, dataset_root, set_backend, caplog, fault
):
    calls = []
    set_backend(
        FAULTS[fault][0] if fault else lambda graph, _: lambda *inputs: (calls.append(1), graph(*inputs))[1]
    )
    eager_detector, compiled_detector = (
        Detector.load(completed_run_directory / "model.safetensors", "cpu", compiled=compiled)
        for compiled in (False, True)
    )
    expected, actual = (
        detector(dataset_root / "val/images/val0000.png", min_score=0)
        for detector in (eager_detector, compiled_detector)
    )
    assert len(actual) and abs(actual.corners - expected.corners).max() < 0.01
    warnings = [
        record for record in caplog.records if record.name.startswith("d2q") and record.levelname == "WARNING"
    ]
    assert (
        bool(warnings) == bool(fault) == (compiled_detector.network.compiled_forward is None) == (not calls)
    )


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("CUDA error: out of memory"),
        BackendCompilerFailed(raise_compiler_error, torch.OutOfMemoryError(), None),
    ],
    ids=["cuBLAS", "CUDA", "while compiling"],
)
def test_only_large_batches_are_split_after_out_of_memory(config, batches, error):
    model, micro_batch_sizes = build_perturbed_model(config), []

    def compute_loss_sums(batch, original=model.compute_loss_sums):
        if len(batch["images"]) > 1 and batch["counts"].max() > 1000:
            micro_batch_sizes.append("failed")
            raise error
        micro_batch_sizes.append(len(batch["images"]))
        return original(batch)

    model.compute_loss_sums = compute_loss_sums
    run_steps(config, model, batches[:5])
    assert micro_batch_sizes == [2, "failed", 1, 1, 2, 2, 1, 1]


@needs_gpu
@parametrize_decoders
def test_a_step_never_waits_for_the_gpu(config, batches):
    model = instantiate(config.model).cuda()
    step = TrainingStep(model, build_optimizer(config, model), 0.1, torch.bfloat16)
    batches = [model.collate_inputs(batch) for batch in batches]
    step(batches[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [step(batch) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(results).isfinite().all()


@needs_gpu
@pytest.mark.parametrize("use_compilation", [False, True])
def test_gpu_predicts_the_same_as_cpu(config, batches, use_compilation):
    model = build_perturbed_model(config)
    tiles = model.collate_inputs(batches[0])["images"].numpy()
    expected = TorchNetwork(copy.deepcopy(model.network), model.card, "cpu")(tiles)
    network = TorchNetwork(
        model.network, model.card, "cuda", False, compiled=use_compilation, cuda_graphs=use_compilation
    )
    for actual in [network(tiles) for _ in range(4)]:
        torch.testing.assert_close(actual.scores, expected.scores, atol=1e-3, rtol=0)
        torch.testing.assert_close(actual.points[:, :3], expected.points[:, :3], atol=0.1, rtol=0)
    assert bool(network.compiled_forward) == use_compilation


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_step_matches_pytorch_adamw_with_gradient_clipping(config, batches, dtype):
    config.optimizer = get_config("common/optimizer.py").optimizer
    config.optimizer.update(lr=1e-3, eps=1e-3)
    config.optimizer.params.backbone_lr_factor = 1
    config.model.backbone.norm = "group"
    model = build_perturbed_model(config)
    reference_model, initial_weights = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    batch = batches[0]  # it has no near tie in query selection, which fp16 could break differently
    TrainingStep(model, build_optimizer(config, model), clip_norm=0.1, dtype=dtype)(
        model.collate_inputs(batch)
    )
    config.optimizer.fused = False
    optimizer = build_optimizer(config, reference_model)
    sum(reference_model(batch).values()).backward()
    assert torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 0.1) > 0.1
    optimizer.step()
    assert (
        max((weight - initial_weights[key]).abs().max() for key, weight in model.state_dict().items()) > 8e-4
    )
    torch.testing.assert_close(
        model.state_dict(), reference_model.state_dict(), atol=3e-4 if dtype else 1e-6, rtol=0
    )
