"""The configs of HRSC2016, DIOR-R and DOTA-v2.0, on generated datasets in their published layouts."""

import json
import zipfile

import numpy as np
from detectron2.config import LazyConfig, instantiate
from PIL import Image

import d2q

REDUCED_SIZE_OVERRIDES = """
    train.max_iter=1 train.device=cpu train.amp.enabled=false dataloader.train.total_batch_size=1
    model.backbone.name=test_resnet model.backbone.pretrained=false data.tile_size=64 data.overlap=16
    model.width=16 model.heads=2 model.hidden=16 model.first_queries=10 model.last_queries=5
    model.encoder_layers=0 model.decoder_layers=1
""".split()  # noqa: SIM905
CORNERS = {"left_top": (20, 10), "right_top": (50, 25), "right_bottom": (45, 35), "left_bottom": (15, 20)}


def write_file(path, content):
    """`content` is text, or the seed of a random image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        Image.fromarray(np.random.default_rng(content).integers(0, 256, (64, 64, 3), np.uint8)).save(path)


def format_tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def write_split_lists(directory, train, val, test):
    for split, stems in dict(train=[train], val=[val], trainval=[train, val], test=[test]).items():
        write_file(directory / f"{split}.txt", "\n".join(stems))


def train_config(name, root, run_directory):
    """Return the class names, and the names of the training scenes and of the evaluation scenes."""
    detector = d2q.train(root, run_directory, config=name, overrides=REDUCED_SIZE_OVERRIDES)
    data = instantiate(LazyConfig.load(str(run_directory / "config.yaml")).data)
    scenes = data.training_tiles.scenes, data.evaluation_scenes
    return detector.class_names, *(sorted(scene.name for scene in split) for split in scenes)


def read_protocol(run_directory):
    scores = json.loads((run_directory / "eval" / "scores.json").read_text())
    return scores["ap"], scores["objects"]


def test_hrsc2016_trains_on_trainval_and_scores_one_class_on_test(tmp_path):
    root, stems = tmp_path / "HRSC2016", ["100000001", "100000002", "100000003"]
    box = format_tags(mbox_cy=30, mbox_w=30, mbox_h=8, mbox_ang=0.4)
    ships = "".join(
        format_tags(HRSC_Object=box + format_tags(mbox_cx=x, Class_ID=100000005 + x, difficult=int(x == 40)))
        for x in (20, 30, 40)
    )
    for seed, (stem, part) in enumerate(zip(stems, ["Train", "Train", "Test"], strict=True)):
        for directory in (root / "FullDataSet", root / part):
            write_file(directory / f"AllImages/{stem}.bmp", seed)
            write_file(
                directory / f"Annotations/{stem}.xml", format_tags(HRSC_Image=format_tags(HRSC_Objects=ships))
            )
    write_split_lists(root / "ImageSets", *stems)
    assert train_config("r50_hrsc2016", root, tmp_path / "run") == (("ship",), stems[:2], stems[2:])
    assert read_protocol(tmp_path / "run") == ("voc07", 2)


def test_dior_r_trains_on_trainval_and_scores_test(tmp_path):
    root, stems, names = tmp_path / "DIOR", ["00001", "05863", "11726"], ("airplane", "golffield")
    box = "".join(format_tags(**{f"x_{name}": x, f"y_{name}": y}) for name, (x, y) in CORNERS.items())
    objects = "".join(format_tags(object=format_tags(name=name, robndbox=box, angle=27)) for name in names)
    upright = format_tags(name="airplane", bndbox=format_tags(xmin=15, ymin=10, xmax=50, ymax=35))
    for seed, (stem, part) in enumerate(zip(stems, ["trainval", "trainval", "test"], strict=True)):
        write_file(root / f"JPEGImages-{part}/{stem}.jpg", seed)
        for kind, content in {"Oriented": objects, "Horizontal": format_tags(object=upright)}.items():
            write_file(
                root / f"Annotations/{kind} Bounding Boxes/{stem}.xml", format_tags(annotation=content)
            )
    write_split_lists(root / "ImageSets/Main", *stems)
    assert train_config("r50_dior_r", root, tmp_path / "run") == (names, stems[:2], stems[2:])
    assert read_protocol(tmp_path / "run") == ("voc07", 2)


def test_dota20_trains_on_its_labels_and_writes_a_test_dev_submission(tmp_path):
    root, stems = tmp_path / "DOTA", ["P0000", "P0003", "P0006", "P9000"]
    polygon = " ".join(f"{x} {y}" for x, y in CORNERS.values())
    for seed, (stem, split) in enumerate(
        zip(stems, ["train", "val", "test-dev", "test-challenge"], strict=True)
    ):
        write_file(root / f"{split}/images/{stem}.png", seed)
        if split in ("train", "val"):
            write_file(root / f"{split}/labelTxt-v1.0/{stem}.txt", f"{polygon} plane 0")
            write_file(root / f"{split}/labelTxt-v2.0/{stem}.txt", f"{polygon} helipad 0")
    class_names, *scene_names = train_config("r50_dota20", root, tmp_path / "run")
    assert len(class_names) == 18 and scene_names == [stems[:2], ["P0006"]]
    submission = zipfile.ZipFile(tmp_path / "run/eval/Task1.zip").namelist()
    assert len(submission) == 18 and "Task1_helipad.txt" in submission
