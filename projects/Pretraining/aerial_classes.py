"""Physical sizes of the real-world classes that pretraining covers."""

# The range of a box's longer side, in meters. It includes the margin that a blurred, small object gets.
SIZE_RANGES = {
    "car": (2.2, 9.0),
    "truck": (5.0, 32.0),
    "ship": (2.5, 480.0),
    "plane": (5.0, 100.0),
    "storage-tank": (2.5, 130.0),
    "tennis-court": (15.0, 42.0),
    "basketball-court": (14.0, 42.0),
    "baseball-diamond": (14.0, 130.0),
    "soccer-field": (35.0, 140.0),
    "running-track": (60.0, 240.0),
    "swimming-pool": (3.5, 70.0),
    "roundabout": (10.0, 200.0),
}
# The classes of the `aerial` model, with the score thresholds of the best F1 on DOTA's training scenes.
# Those of vehicles are 0.1 lower, since DOTA-v1.0 leaves many real cars unlabeled.
MIN_SCORES = {
    "car": 0.6,
    "truck": 0.6,
    "ship": 0.55,
    "plane": 0.6,
    "storage-tank": 0.7,
    "tennis-court": 0.74,
}
