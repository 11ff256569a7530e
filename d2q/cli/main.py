"""The `d2q` command."""

from collections.abc import Callable
from typing import Annotated

import typer

import d2q
from d2q.cli import data, doctor, evaluate, matching, models, predict, train
from d2q.cli.logging_setup import configure_garbage_collector, handle_cli_errors

app = typer.Typer(
    help="Oriented object detection in aerial images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"d2q {d2q.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


_COMMANDS: dict[str, Callable[..., None]] = {
    "change": matching.detect_changes,
    "check": data.check_dataset,
    "convert": data.convert_dataset,
    "demo": train.run_demo,
    "doctor": doctor.run_doctor,
    "eval": evaluate.evaluate_model,
    "export": models.export_model,
    "info": models.print_model_info,
    "match": matching.match_images,
    "merge": evaluate.merge_results,
    "predict": predict.predict_images,
    "score": evaluate.score_results,
    "split": data.split_dataset,
    "train": train.train_model,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    configure_garbage_collector()
    with handle_cli_errors():
        app(prog_name="d2q")
