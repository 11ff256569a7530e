"""`data.heading`, from label files to the model metadata."""

import numpy as np
import pytest
from PIL import Image

from d2q.engine import get_config
from d2q.engine.tasks import build_task
from d2q.errors import UserError
from d2q.serialization.metadata_estimation import DataConfig, build_default_metadata
from d2q.serialization.saved_model import SavedModel

DOTA_HEADER = "imagesource:GoogleEarth\ngsd:0.5\n"
LABELS = "4 4 24 4 24 14 4 14 plane 0\n4 30 24 30 24 40 4 40 harbor 0\n40 4 60 4 60 24 40 24 ship 0\n"


def build_heading_task(root, header=DOTA_HEADER, prefix="P000", model=None, **data):
    for index, split in enumerate(("train", "val")):
        (root / split).mkdir()
        pixels = np.random.default_rng(index).integers(0, 256, (64, 64, 3), np.uint8)
        Image.fromarray(pixels).save(root / split / f"{prefix}{index}.png")
        (root / split / f"{prefix}{index}.txt").write_text(header + LABELS)
    config = get_config("tiny.py")
    config.data.update(root=str(root), **data)
    config.model.update(model or {})
    return build_task(config)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("plane", "ship")),
        ({"header": ""}, ()),
        ({"header": "imagesource:None\ngsd:0.5\n"}, ()),
        ({"prefix": "export"}, ()),
        ({"heading": False}, ()),
        ({"heading": "harbor"}, ("harbor",)),
        ({"heading": True, "header": "", "class_names": ["ship", "harbor"]}, ("ship", "harbor")),
        ({"class_names": ["ship", "harbor"]}, ("ship",)),
        ({"single_class": "object"}, ()),
        ({"single_class": "object", "ignore_classes": ["harbor"]}, ("object",)),
        ({"model": {"own_axes": False}}, ()),
        ({"heading_classes": ["ship"], "header": ""}, ()),  # the saved config of a run on other labels
    ],
)
def test_new_run_learns_the_headings_that_the_labels_have(tmp_path, options, expected):
    task = build_heading_task(tmp_path, **options)
    task.resolve_training_config(SavedModel(), is_resumed=False)
    assert task.build_data_source().card.heading_classes == expected


@pytest.mark.parametrize("saved_values", [{}, {"heading_classes": ["harbor"]}])
def test_evaluation_builds_the_checkpoints_heading_head(tmp_path, saved_values):
    data_config = build_default_metadata(DataConfig(), ["plane", "harbor", "ship"]).to_data_config()
    del data_config["heading_classes"]
    task = build_heading_task(tmp_path, heading=True)
    task.resolve_evaluation_config(SavedModel(data_config=data_config | saved_values))
    assert list(task.build_data_source().card.heading_classes) == saved_values.get("heading_classes", [])


def test_unknown_heading_class_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"data\.heading.* has 'boat'"):
        build_heading_task(tmp_path, heading=["boat"]).resolve_training_config(SavedModel(), is_resumed=False)
