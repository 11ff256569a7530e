import json
import subprocess
import sys

import pytest

from d2q.errors import UserError
from d2q.evaluation.file_evaluation import evaluate_result_files

BOX = "10 10 50 10 50 30 10 30"


@pytest.fixture
def directories(tmp_path):
    """Results that detect the ship of scene b, and a dataset with a in train, and b and c in val."""
    for split, name in [("train", "a"), ("val", "b"), ("val", "c")]:
        (tmp_path / "data" / split / "labelTxt").mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / split / "labelTxt" / f"{name}.txt").write_text(f"{BOX} ship 0\n")
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "Task1_ship.txt").write_text(f"b 0.9 {BOX}\n")
    return tmp_path / "results", tmp_path / "data"


@pytest.mark.parametrize("mode", ["v1.0 voc07", "v1.0 area", "v1.5 voc07"])
def test_real_results_match_devkit_ap(real_data, mode):
    directory, (version, ap) = real_data / "dota-val", mode.split()
    expected = json.loads((directory / "devkit-ap.json").read_text())[mode]
    if version == "v1.5":
        expected["container-crane"] = 0
    metrics = evaluate_result_files(directory / "detections", directory / "labelTxt", f"dota-{version}", ap)
    assert metrics.to_json()["classes"] == pytest.approx(expected, abs=0.01)


def test_score_prints_json_without_importing_pytorch(directories):
    command = [sys.executable, "-X", "importtime", "-m", "d2q", "score", *directories, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    summary = json.loads(result.stdout)
    assert (summary["mAP"], summary["classes"], summary["protocol"]) == (50, {"ship": 50}, "custom")
    assert "d2q.evaluation" in result.stderr
    assert " torch\n" not in result.stderr


def test_results_on_several_splits_are_scored_on_their_union(directories):
    (directories[0] / "Task1_ship.txt").write_text(f"a 0.9 {BOX}\nb 0.9 {BOX}\n")
    assert evaluate_result_files(*directories).mean.ap == pytest.approx(200 / 3)
    assert evaluate_result_files(*directories, split="train").mean.ap == 100


def test_ambiguous_scene_names_require_split(directories):
    (directories[1] / "train" / "labelTxt" / "b.txt").write_text(f"{BOX} plane 0\n")
    with pytest.raises(UserError, match="--split"):
        evaluate_result_files(*directories)
    assert evaluate_result_files(*directories, split="val").mean.ap == 50


def test_tile_results_error_suggests_merge(directories):
    (directories[0] / "Task1_ship.txt").write_text(f"b__1__0___0 0.9 {BOX}\n")
    with pytest.raises(UserError, match="d2q merge"):
        evaluate_result_files(*directories)


def test_task_2_prefers_task2_files_and_falls_back_to_task1(directories):
    assert evaluate_result_files(*directories, task=2).mean.ap == 50
    (directories[0] / "Task2_ship.txt").write_text("b 0.9 10 10 50 30\nc 0.8 10 10 50 30\n")
    assert evaluate_result_files(*directories, task=2).mean.ap == 100


def test_report_from_result_files_shows_map(directories, tmp_path):
    evaluate_result_files(*directories, report=tmp_path / "report.html")
    assert "mAP 50.00" in (tmp_path / "report.html").read_text()
