"""Templates of unlabeled clutter: buildings, sheds, trees and debris."""

from projects.Pretraining.scenes import colors
from projects.Pretraining.scenes.colors import sample_mixture, scale_color
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import (
    CategorySpec,
    ObjectTemplate,
    build_ellipse,
    build_rectangle,
    build_symmetric_polygon,
    sample_blob_polygon,
    split_interval,
)


def generate_building(rng: SceneRandom) -> ObjectTemplate:
    """Generate a flat-roofed building, with rooftop details that are hard negatives for vehicles."""
    template = ObjectTemplate(rng.sample_log_uniform(1, 3.5))
    roof = colors.sample_roof_color(rng)
    height = rng.sample_log_uniform(0.06, 0.5)
    for _ in range(rng.randint(1, 4)):
        half_width, gain, roof_height = (
            rng.uniform(0.35, 1),
            rng.jitter_value(1, 0.2),
            rng.jitter_value(height, 0.4),
        )
        polygon = build_rectangle(
            rng.uniform(-1, -0.3), rng.uniform(0.3, 1), half_width, rng.choice([1, -1]) * (1 - half_width)
        )
        template.add_polygon(polygon, scale_color(roof, gain), roof_height)
        if rng.sample_bernoulli(0.4):
            template.add_line(polygon, scale_color(roof, rng.sample_log_uniform(0.6, 1.4)), roof_height * 1.1)
    if rng.sample_bernoulli(0.3):
        for start, _ in split_interval(-0.6, 0.6, rng.randint(3, 12)):
            template.add_line([(start, -0.6), (start, 0.6)], scale_color(roof, 0.75), height)
    elif rng.sample_bernoulli(0.35):  # rows of skylights or vents
        color = sample_mixture(rng, colors.sample_white, colors.sample_gray, colors.sample_dark_color)
        row_count, length_fraction, width_fraction = (
            rng.randint(1, 5),
            rng.uniform(0.15, 0.7),
            rng.uniform(0.1, 0.6),
        )
        for start, end in split_interval(-0.6, 0.7, rng.randint(3, 9)):
            for left, right in split_interval(-0.7, 0.7, row_count):
                half_width, stop = (
                    width_fraction * (right - left) / 2,
                    start + length_fraction * (end - start),
                )
                template.add_rectangle(start, stop, half_width, color, height, (left + right) / 2)
    template.add_random_details(rng, rng.randint(0, 9), (0.6, 0.6), roof, height * 1.2)
    return template


def generate_shed(rng: SceneRandom) -> ObjectTemplate:
    """Generate a small, nearly square roof, which is a hard negative for tanks."""
    template = ObjectTemplate(rng.uniform(1, 1.4))
    color = sample_mixture(rng, colors.sample_white, colors.sample_roof_color, colors.sample_pool_color)
    template.add_rectangle(-1, 1, 1, color, rng.uniform(0.05, 0.6))
    return template


def generate_tree(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(rng.uniform(1, 1.3))
    foliage = colors.sample_foliage_color(rng)
    height = rng.uniform(0.3, 0.8)
    template.add_polygon(sample_blob_polygon(rng, 0.4), scale_color(foliage, 0.8), height * 0.7)
    for _ in range(6):
        u, v, radius = rng.uniform(-0.55, 0.55), rng.uniform(-0.55, 0.55), rng.uniform(0.15, 0.3)
        template.add_polygon(
            build_ellipse(u, v, radius, radius),
            scale_color(foliage, rng.uniform(0.7, 1.5)),
            rng.jitter_value(height, 0.2),
        )
    return template


def generate_debris(rng: SceneRandom) -> ObjectTemplate:
    """Generate small clutter, such as rocks, sheds and road markings."""
    template = ObjectTemplate(rng.sample_log_uniform(1, 4))
    color = sample_mixture(rng, colors.sample_paint_color, colors.sample_land_color)
    height, arrow = (
        rng.choice([0, 0.3, 0.6]),
        build_symmetric_polygon([(-1, 0.25), (0.3, 0.25), (0.3, 1), (1, 0)]),
    )
    template.add_polygon(
        rng.choice(
            [
                sample_blob_polygon(rng, 0.7, 7),
                sample_blob_polygon(rng, 0.4),
                build_rectangle(-1, 1, 1),
                arrow,
            ]
        ),
        color,
        height,
    )
    template.add_random_details(rng, rng.randint(0, 3), (0.9, 0.9), color, height)
    return template


BUILDING_SPEC = CategorySpec(generate_building, (24, 220), max_group_size=8)
SHED_SPEC = CategorySpec(generate_shed, (7, 36), max_group_size=6)
TREE_SPEC = CategorySpec(generate_tree, (6, 40), max_group_size=30)
DEBRIS_SPEC = CategorySpec(generate_debris, (3, 22), "any", 16)
