"""`make accuracy`: trains the default recipe and YOLO on several datasets, for equal time on one core."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from benchmarks.accuracy.datasets import DATASETS, prepare_dataset
from benchmarks.accuracy.runs import train_and_evaluate
from benchmarks.timing import find_data_directory

MODELS = ("d2q", "d2q-random", "yolo11n", "yolo26n")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    installed_models = MODELS if find_spec("ultralytics") else MODELS[:2]
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=installed_models)
    parser.add_argument("--quick", action="store_true", help="evaluate on a holdout of the training split")
    parser.add_argument("--minutes", type=float, help="time budget per run (default: depends on the dataset)")
    parser.add_argument("--iterations", type=int, help="train d2q models for this many iterations instead")
    parser.add_argument("--out", type=Path, default=Path("output", "accuracy"))
    parser.add_argument(
        "--with", dest="overrides", nargs=argparse.REMAINDER, default=[], help="arguments for `d2q train`"
    )
    options = parser.parse_args()
    if find_data_directory() is None:
        names = sorted({spec.directory for spec in DATASETS.values()})
        parser.error(f"set D2Q_DATA to a directory that contains {', '.join(names)}")
    if options.iterations is not None:
        options.overrides += [f"train.max_iter={options.iterations}"]
    return options


def main() -> None:
    options, data_directory = parse_options(), find_data_directory()
    assert data_directory
    output_directory = options.out.resolve()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print("| set | model | AP50 | AP75 | AP50:95 | CPU seconds |\n|---|---|--:|--:|--:|--:|", flush=True)
    for name in options.sets:
        spec, label = DATASETS[name], f"{name}-quick" if options.quick else name
        minutes = options.minutes or (spec.quick_minutes if options.quick else spec.minutes)
        data_root = prepare_dataset(spec, data_directory, output_directory / "sets" / label, options.quick)
        for model in options.models:
            run_count = len(list(output_directory.glob(f"{label}-{model}-*")))
            run_directory = output_directory / f"{label}-{model}-{run_count + 1}"
            arguments = model, spec, data_root, run_directory, minutes, options.overrides
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                *mean_aps, seconds = executor.submit(train_and_evaluate, *arguments).result()
            cells = name, model, *(f"{mean_ap:.1f}" for mean_ap in mean_aps), f"{seconds:.0f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
