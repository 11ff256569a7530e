import zipfile

import numpy as np
import pytest

from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.evaluation import read_results, write_results, write_submission
from d2q.geometry.boxes import compute_axis_aligned_bounds
from d2q.results import dota
from d2q.results.dota import DotaResults

LINES = "P1 0.9 0 0 10 0 10 5 0 5\nmy scene 2 1e-3 1.5 1 9 1 9 4 -1 4\n"


def make_random_detections(class_names, count=30, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % len(class_names)
    return Detections(
        rng.uniform(-5, 20_000, (count, 4, 2)), rng.random(count, np.float32), labels, class_names
    )


def test_special_characters_round_trip_without_escaping_the_directory(tmp_path):
    names = ("a/b", "../x", "c:\\d", "50%2F", "grúa móvil", "船")
    detections = {"a scene": make_random_detections(names), "#1.b,c": make_random_detections(names, seed=1)}
    write_results(DotaResults.from_scene_detections(detections, names), tmp_path / "out")
    assert [path.parent.name for path in tmp_path.rglob("*.txt")] == ["out"] * len(names)
    for name, actual in read_results(tmp_path / "out").group_by_scene().items():
        actual, expected = (
            actual[np.argsort(actual.scores)],
            detections[name][np.argsort(detections[name].scores)],
        )
        np.testing.assert_allclose(actual.corners, expected.corners, atol=0.005)
        np.testing.assert_array_equal(actual.scores.astype(np.float32), expected.scores)
        assert [actual.class_names[label] for label in actual.labels] == [
            names[label] for label in expected.labels
        ]


def test_submission_is_flat_and_has_every_class(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(dota.logger, "warning", lambda text, *values: warnings.append(text % values))
    detections = {
        "P1": make_random_detections(("storage tank",), 3),
        "P2": make_random_detections(("ship",), 0),
    }
    paths = write_submission(detections, ["storage tank"], tmp_path, "dota-v1.5", "test")
    assert warnings == ["the test split of dota-v1.5 has 937 scenes, but these results cover 2"]
    for task, path, field_count in zip((1, 2), paths, (10, 6), strict=True):
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name).decode().splitlines() for name in archive.namelist()}
        assert len(files) == 16
        assert len(files[f"Task{task}_storage-tank.txt"]) == 3
        assert [line.split(" ")[:2] for line in files[f"Task{task}_container-crane.txt"]] == [["P1", "0"]]
        assert {len(line.split(" ")) for lines in files.values() for line in lines} == {field_count}
    axis_aligned = read_results(tmp_path, task=2).detections
    np.testing.assert_allclose(
        compute_axis_aligned_bounds(axis_aligned[axis_aligned.scores > 0].corners),
        compute_axis_aligned_bounds(detections["P1"].corners),
        atol=0.005,
    )


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n"),
        f"\n  {LINES}\n \n",
        LINES.replace(" 0 ", "\t0  ").strip(),
    ],
)
def test_reader_accepts_bom_crlf_and_extra_whitespace(tmp_path, text):
    with zipfile.ZipFile(tmp_path / "results.zip", "w") as archive:
        archive.writestr("results/Task1_ship.txt", text)
        archive.writestr("results/Task1_plane.txt", "")
        archive.writestr("__MACOSX/results/._Task1_ship.txt", b"\x00\x05\xff")
    results = read_results(tmp_path / "results.zip")
    assert results.scene_names == ("P1", "my scene 2")
    assert results.detections.scores.tolist() == [0.9, 0.001]
    assert results.detections.corners[1].tolist() == [[1.5, 1], [9, 1], [9, 4], [-1, 4]]


@pytest.mark.parametrize(
    "line",
    ["000001 0.9 0 0 10 0 10 5 0", "P1 nan 0 0 1 0 1 1 0 1", "P1 0,9 0 0 1 0 1 1 0 1", "P1 0.9 0 0 5 5"],
)
def test_malformed_line_error_has_file_and_line_number(tmp_path, line):
    (tmp_path / "Task1_ship.txt").write_text(f"{LINES}\n{line}\n{LINES}")
    with pytest.raises(UserError, match=r"Task1_ship\.txt, line 4: expected scene, score"):
        read_results(tmp_path)


def test_invalid_result_sources_raise(tmp_path, monkeypatch):
    (tmp_path / "text.zip").write_text(LINES)
    with zipfile.ZipFile(tmp_path / "twice.zip", "w") as archive:
        archive.writestr("a/Task1_ship.txt", LINES)
        archive.writestr("b/Task1_ship.txt", LINES)
    for name, message in [
        ("", "no result files"),
        ("x", "no such"),
        ("text.zip", "neither"),
        ("twice.zip", "same"),
    ]:
        with pytest.raises(UserError, match=message):
            read_results(tmp_path / name)
    monkeypatch.setattr(dota, "MAX_UNCOMPRESSED_BYTES", 10)
    with pytest.raises(UserError, match="unpack it first"):
        read_results(tmp_path / "twice.zip")


def test_scene_names_are_normalized_to_nfc(tmp_path):
    line = " 0.9 0 0 10 0 10 5 0 5\n"
    (tmp_path / "Task1_ship.txt").write_text(f"e\u0301{line}\xe9{line}", encoding="utf-8")
    scenes = read_results(tmp_path).group_by_scene()
    assert {name: len(detections) for name, detections in scenes.items()} == {"\xe9": 2}
