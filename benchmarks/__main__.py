"""`python -m benchmarks [TOPIC...]`: times d2q and the installed baselines, as a Markdown table."""

import argparse
import importlib
from pathlib import Path

from benchmarks.timing import find_data_directory

TOPICS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(TOPICS)} (default: all)"
    )
    topics = parser.parse_args().topics or TOPICS
    if not set(topics) <= set(TOPICS):
        parser.error(f"each TOPIC must be one of {TOPICS}, got {topics}")
    data_directory = find_data_directory()
    print(f"Datasets: {data_directory}" if data_directory else "$D2Q_DATA not found; using synthetic inputs")
    print("\n| workload | d2q | baseline | baseline time | speedup |\n|---|--:|---|--:|--:|")
    for topic in topics:
        for result in importlib.import_module(f"benchmarks.bench_{topic}").run_benchmarks(data_directory):
            baseline_time, speedup = "not installed" if result.baseline else "", ""
            if result.baseline_seconds is not None:
                baseline_time, speedup = (
                    format_duration(result.baseline_seconds),
                    f"{result.baseline_seconds / result.seconds:.1f}x",
                )
            cells = result.workload, format_duration(result.seconds), result.baseline, baseline_time, speedup
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
