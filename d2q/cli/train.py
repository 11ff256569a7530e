"""The commands `train` and `demo`."""

import itertools
import shlex
from pathlib import Path
from typing import Annotated

import typer

from d2q.cli import options
from d2q.errors import UserError
from d2q.progress import console

TRAIN_SCENE_COUNT, VALIDATION_SCENE_COUNT = 200, 24
DEMO_MAX_ITER = 1500


def train_model(
    data: Annotated[Path, typer.Argument(help="A dataset, in any layout of docs/data.md.")],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory for this run.")],
    overrides: options.Overrides = None,
    config: Annotated[
        str | None,
        typer.Option(help="A built-in config's name, or a file. By default base on a GPU, tiny on a CPU."),
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="By default, the config's schedule.")] = None,
    minutes: Annotated[float | None, typer.Option(help="A time budget, instead of --epochs.")] = None,
    num_gpus: Annotated[int, typer.Option(min=1)] = 1,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from the last checkpoint.")] = False,
    initial_weights: Annotated[
        Path | None, typer.Option("--from", help="A model.safetensors to fine-tune, also on new classes.")
    ] = None,
) -> None:
    """Train a detector, and keep the model that is best on validation data."""
    from d2q.engine.launch import build_training_job
    from d2q.serialization.metadata import read_model_metadata

    job = build_training_job(
        data, output_directory, config, epochs, minutes, initial_weights, overrides or [], resume
    )
    job.launch_workers(num_gpus)
    if (model := output_directory / "model.safetensors").exists():
        has_custom_code = "custom_code" in read_model_metadata(model)
        extra_arguments = ["--trust-config", output_directory / "config.yaml"] if has_custom_code else []
        console.print(f"\nNext: {_format_predict_command(output_directory, 'IMAGES', *extra_arguments)}")


def run_demo(
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="By default, a new directory under output/.")
    ] = None,
    overrides: options.Overrides = None,
) -> None:
    """Generate synthetic aerial scenes, train a small detector on them, and evaluate it on held-out ones."""
    from d2q.demo import generate_dataset
    from d2q.engine.launch import TrainingJob
    from d2q.ops import native

    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    output_directory = output_directory or next(
        path for name in names if not (path := Path("output", name)).exists()
    )
    if output_directory.exists() and any(output_directory.iterdir()):
        raise UserError(f"--out {output_directory} is not empty; choose another directory")
    native.require_extension()
    root = output_directory / "scenes"
    generate_dataset(root, TRAIN_SCENE_COUNT, VALIDATION_SCENE_COUNT)
    demo_overrides = [f"data.root={root}", f"data.cache_dir={output_directory / 'cache'}"]
    demo_overrides += [f"train.output_dir={output_directory}", f"train.max_iter={DEMO_MAX_ITER}"]
    # The pretrained weights were trained on similar scenes. Random weights need a higher learning rate.
    demo_overrides += ["train.progress_bar=true", "train.shipped_start=false", "optimizer.lr=8e-3"]
    TrainingJob("tiny", [*demo_overrides, *(overrides or [])]).launch_workers()
    eval_directory = output_directory / "eval"
    console.print(f"\nSee {eval_directory / 'report.html'} and {eval_directory / 'pictures'}")
    console.print(f"Next: {_format_predict_command(output_directory, root / 'val' / 'images')}")


def _format_predict_command(run_directory: Path, images: Path | str, *extra_arguments: object) -> str:
    model, predictions = run_directory / "model.safetensors", run_directory / "predictions"
    command = ["d2q", "predict", model, images, "--out", predictions, "--draw", *extra_arguments]
    return shlex.join(map(str, command))
