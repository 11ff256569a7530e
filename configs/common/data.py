from detectron2.config import LazyCall as L

from d2q.engine import (
    DataSource,
    EvaluationMapper,
    RotatedEvaluator,
    TrainingMapper,
    build_data_reference,
    build_test_loader,
    build_train_loader,
    evaluation_scenes,
    training_tiles,
)
from d2q.engine.augmentations import RandomPlacement

data = L(DataSource)(
    root=None,
    version=None,  # of DOTA, if the directory has several
    class_field=None,  # the property that names a GeoJSON feature's class
    box_angle=None,  # the angle convention of five-element COCO boxes
    ignore_classes=None,  # neither foreground nor background, in training and evaluation
    single_class=None,  # merge all classes into one with this name
    heading=None,  # whether the labels' first edge is the front: true, false or class names; None detects it
    bands=None,  # 1-based band indices
    value_range=None,  # [low, high] of images that are not 8-bit, instead of `stretches`
    train_splits=["train"],
    test_split=None,  # defaults to val, or to test if val is missing or used for training
    protocol=None,  # of evaluation, such as "voc07" for 11-point AP; None is the dataset's
    cache_dir=None,
    largest_tile=1024,
    crop_size=None,  # px: train on object-centered crops instead of whole tiles
    object_sizes=None,  # px: rescale so that small objects are in this range; None disables rescaling
    held_share=1.0,  # estimated queries = 1.5 * this quantile of the object counts of non-empty tiles
    # For the keys below, None means estimated from the training data or read from the checkpoint.
    class_names=None,
    tile_size=None,
    overlap=None,
    scales=None,
    queries=1000,  # of the last decoder layer
    gsd=0,  # meters per pixel to which georeferenced images are resampled; 0 disables resampling
    stretches=None,  # contrast stretches from 16-bit and floating-point values to 8 bits
    train_names="${dataloader.train.dataset.names}",
    test_names="${oc.select:dataloader.test.dataset.names,null}",
    needs_validation="${train.keep_best}",
)

dataloader = dict(
    train=L(build_train_loader)(
        dataset=L(training_tiles)(data="${data}", names=None, rare_share=0.0, empty_share=0.1, mosaic=0.0),
        mapper=L(TrainingMapper)(
            cache=build_data_reference("cache"), placement=L(RandomPlacement)(), augmentations=[]
        ),
        total_batch_size=8,
        num_workers=None,  # defaults to 0 on a CPU; on a GPU, to the CPU cores per rank minus one
    ),
    test=L(build_test_loader)(
        dataset=L(evaluation_scenes)(data="${data}", names=None),
        mapper=L(EvaluationMapper)(min_score="${oc.select:dataloader.evaluator.min_score,0.01}", flips=False),
        batch_size=32,  # scenes; their tiles are batched together
        num_workers=0,
    ),
    evaluator=L(RotatedEvaluator)(data="${data}", output_dir="${train.output_dir}/eval"),
)
