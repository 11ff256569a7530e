"""Procedurally generated classes, which train fine-grained discrimination of arbitrary shapes.

A supercategory fixes a polygon and one marking. Its classes differ only in a second marking. `class_rng`
samples what a class shares, and `rng` samples the variation between instances.
"""

import math
from functools import partial

from projects.Pretraining.scenes import colors
from projects.Pretraining.scenes.colors import Color, blend_colors, scale_color
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import (
    CategorySpec,
    ObjectTemplate,
    Points,
    build_ellipse,
    build_rectangle,
    build_symmetric_polygon,
    normalize_points,
    scale_points,
    split_interval,
)

SUPERCATEGORY_COUNT, CLASSES_PER_SUPERCATEGORY = 11, 3


def _sample_polygon(class_rng: SceneRandom, rng: SceneRandom, shape_type: int) -> Points:
    if shape_type == 0:
        return build_rectangle(-1, 1, 1)
    if shape_type == 1:  # star shape
        arm_count, inner_radius = class_rng.randint(3, 6), rng.jitter_value(class_rng.uniform(0.25, 0.8))
        radii = enumerate([1, 1, inner_radius] * arm_count)
        angles = [(radius, math.tau * (step - 0.5) / (3 * arm_count)) for step, radius in radii]
        return normalize_points(
            [(radius * math.cos(angle), radius * math.sin(angle)) for radius, angle in angles]
        )
    cells = split_interval(-1, 1, class_rng.randint(3, 6))
    half_widths = [rng.jitter_value(class_rng.uniform(0.15, 1)) for _ in cells]
    if shape_type == 2:  # stepped profile
        return normalize_points(
            build_symmetric_polygon(
                [(u, half_width) for cell, half_width in zip(cells, half_widths, strict=True) for u in cell]
            )
        )
    return normalize_points(
        build_symmetric_polygon(
            [(start, half_width) for (start, _), half_width in zip(cells, half_widths, strict=True)]
        )
    )


def _add_marking(
    template: ObjectTemplate,
    class_rng: SceneRandom,
    rng: SceneRandom,
    polygon: Points,
    body_color: Color,
    height: float,
) -> None:
    """Add one marking that contrasts with `body_color` or has a class-specific color."""
    contrasting_color = colors.sample_dark_color(rng) if sum(body_color) > 380 else colors.sample_white(rng)
    color = blend_colors(
        body_color,
        colors.sample_saturated_color(class_rng) if class_rng.sample_bernoulli(0.3) else contrasting_color,
        rng.uniform(0.35, 1),
    )
    height *= class_rng.choice([1, 1, 0.6, 1.4])
    u = class_rng.uniform(-0.55, 0.55)
    half_width = rng.jitter_value(class_rng.uniform(0.2, 0.6))
    count = class_rng.randint(2, 6)
    match class_rng.randrange(6):
        case 0:
            for start, end in split_interval(-0.75, 0.85, count):
                template.add_rectangle(start, (start + end) / 2, half_width, color, height)
        case 1:
            for left, right in split_interval(-0.7, 0.7, count // 2):
                template.add_rectangle(-0.75, 0.75, (right - left) / 6, color, height, (left + right) / 2)
        case 2:
            for start, end in split_interval(-0.7, 0.7, count // 2):
                template.add_polygon(
                    build_ellipse((start + end) / 2, 0, 0.3 * (end - start), half_width), color, height
                )
        case 3:
            template.add_line(
                scale_points([*polygon, polygon[0]], half_width + 0.3, half_width + 0.3), color, height
            )
        case 4:
            template.add_polygon(
                [(u - 0.35, -half_width), (u - 0.35, half_width), (u + 0.4, 0)], color, height
            )
        case _:
            template.add_rectangle(u - 0.2, u + 0.2, half_width, color, height, class_rng.choice([0, 0.35]))


def generate_object(rng: SceneRandom, supercategory: int, variant: int) -> ObjectTemplate:
    class_rng = SceneRandom(supercategory)
    template = ObjectTemplate(
        rng.jitter_value(class_rng.sample_log_uniform(1, 1.4 if supercategory % 4 == 1 else 7))
    )
    polygon = _sample_polygon(class_rng, rng, supercategory % 4)
    height = rng.jitter_value(class_rng.choice([0, 0.2, 0.5]), 0.5)
    samplers = [colors.sample_paint_color] * 2 + [colors.sample_roof_color, colors.sample_land_color]
    body_color = class_rng.choice(samplers)(rng)
    template.add_polygon(polygon, scale_color(body_color, rng.jitter_value(0.85)), height * 0.8)
    template.add_polygon(scale_points(polygon, 0.92, 0.8), body_color, height)
    _add_marking(template, class_rng, rng, polygon, body_color, height)
    _add_marking(template, SceneRandom(f"{supercategory}-{variant}"), rng, polygon, body_color, height)
    template.add_random_details(rng, rng.randint(0, 2), (0.6, 0.4), body_color, height)
    return template


CATEGORY_SPECS = {
    f"invented-{supercategory}{'abc'[variant]}": CategorySpec(
        partial(generate_object, supercategory=supercategory, variant=variant), (14, 130), "any", 8
    )
    for supercategory in range(SUPERCATEGORY_COUNT)
    for variant in range(CLASSES_PER_SUPERCATEGORY)
}
