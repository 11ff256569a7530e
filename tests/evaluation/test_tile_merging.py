import pytest

from d2q.errors import UserError
from d2q.evaluation.tile_merging import merge_result_files


@pytest.fixture
def tile_directory(tmp_path):
    """One ship of scene a__b in three tiles, in both naming schemes, and a ship of another scene."""
    directory = tmp_path / "tiles"
    directory.mkdir()
    (directory / "Task1_ship.txt").write_text(
        "a__b__1024__0___0 0.7 900 10 940 10 940 20 900 20\n"
        "c__1__0___0 0.6 900 10 940 10 940 20 900 20\n"
        "a__b__0.5__400___0 0.9 51 5 71 5 71 10 51 10\n"
        "a__b__682__824___0 0.8 76 10 116 10 116 20 76 20\n"
    )
    (directory / "Task1_harbor.txt").write_text("c__1__0___0 0.5 900 10 940 10 940 20 900 20\n")
    return directory


def test_merge_maps_boxes_to_scenes_and_suppresses_by_scene_and_class(tile_directory, tmp_path, d2q_command):
    result = d2q_command("merge", tile_directory, tmp_path / "out")
    assert result.stdout.startswith("5 detections on 4 tiles became 3 on 2 scenes")
    assert sorted((tmp_path / "out" / "Task1_ship.txt").read_text().splitlines()) == [
        "a__b 0.9 902.00 10.00 942.00 10.00 942.00 20.00 902.00 20.00",
        "c 0.6 900.00 10.00 940.00 10.00 940.00 20.00 900.00 20.00",
    ]


def test_higher_iou_threshold_keeps_more_boxes(tile_directory, tmp_path):
    assert len(merge_result_files(tile_directory, tmp_path / "out", 0.95)[1].detections) == 4


def test_output_equal_to_input_raises(tile_directory):
    with pytest.raises(UserError, match="overwritten"):
        merge_result_files(tile_directory, tile_directory / ".." / "tiles", 0.3)


def test_scene_results_raise(tile_directory, tmp_path):
    merge_result_files(tile_directory, tmp_path / "out", 0.3)
    with pytest.raises(UserError, match="not a tile's name"):
        merge_result_files(tmp_path / "out", tmp_path / "again", 0.3)
