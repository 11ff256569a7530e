"""Templates of static objects: sports fields, tanks, bridges, jetties and houses."""

import math

from projects.Pretraining.scenes import colors
from projects.Pretraining.scenes.colors import Color, blend_colors, sample_mixture, scale_color
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import (
    CategorySpec,
    ObjectTemplate,
    build_ellipse,
    build_rectangle,
    sample_blob_polygon,
    scale_points,
    split_interval,
)


def _generate_sports_field(
    rng: SceneRandom, aspect_ratio: float, surface_color: Color
) -> tuple[ObjectTemplate, Color]:
    """Return a rectangular field with a background, and the color of its lines."""
    template = ObjectTemplate(rng.jitter_value(aspect_ratio, 0.07))
    line_color = blend_colors(surface_color, colors.sample_white(rng), rng.sample_log_uniform(0.1, 1))
    samplers = colors.sample_grass_color, colors.sample_terracotta_color, colors.sample_pavement_color
    border_color = rng.choice([surface_color, surface_color, *(sample(rng) for sample in samplers)])
    template.create_background().add_rectangle(
        -rng.jitter_value(1.35), rng.jitter_value(1.35), rng.jitter_value(1.5), border_color
    )
    template.add_rectangle(-1, 1, 1, surface_color)
    return template, line_color


def _sample_court_color(rng: SceneRandom) -> Color:
    return sample_mixture(
        rng,
        colors.sample_grass_color,
        colors.sample_terracotta_color,
        colors.sample_saturated_color,
        colors.sample_pavement_color,
    )


def generate_tennis_court(rng: SceneRandom) -> ObjectTemplate:
    is_clay = rng.sample_bernoulli(0.25)
    clay_color = scale_color(
        (rng.uniform(170, 200), rng.uniform(95, 125), rng.uniform(60, 90)), rng.uniform(0.7, 1.1)
    )
    template, line_color = _generate_sports_field(
        rng, 2.17, clay_color if is_clay else _sample_court_color(rng)
    )
    if is_clay:
        template.create_background().add_rectangle(-1.55, 1.55, rng.uniform(1.5, 2.5), clay_color)
    for lines in (
        build_rectangle(-1, 1, 1),
        build_rectangle(-1, 1, 0.75),
        build_rectangle(-0.54, 0.54, 0.75),
        [(-0.54, 0), (0.54, 0)],
    ):
        template.add_line(lines, line_color)
    template.add_line([(0, -1), (0, 1)], colors.sample_gray(rng, 30, 220), 0.04)
    return template


def generate_basketball_court(rng: SceneRandom) -> ObjectTemplate:
    surface_color = _sample_court_color(rng)
    template, line_color = _generate_sports_field(rng, 1.8, surface_color)
    free_throw_lane_color = surface_color if rng.sample_bernoulli(0.5) else _sample_court_color(rng)
    for end in (1, -1):
        template.add_rectangle(end, 0.6 * end, 0.28, free_throw_lane_color)
        for lines in (
            build_rectangle(1, 0.6, 0.28),
            build_ellipse(0.6, 0, 0.13, 0.24),
            build_ellipse(1, 0, 0.56, 0.88, 0.25, 0.75),
        ):
            template.add_line(scale_points(lines, end, 1), line_color)
    template.add_line(build_rectangle(-1, 0, 1), line_color)
    template.add_line(build_rectangle(0, 1, 1), line_color)
    template.add_line(build_ellipse(0, 0, 0.13, 0.24), line_color)
    return template


def generate_football_pitch(rng: SceneRandom) -> ObjectTemplate:
    grass_color = blend_colors(
        colors.sample_grass_color(rng), colors.sample_soil_color(rng), rng.random() ** 3
    )
    template, line_color = _generate_sports_field(rng, 1.55, grass_color)
    stripe_color = scale_color(grass_color, rng.jitter_value(1))
    for start, end in split_interval(-1, 1, rng.randint(6, 18))[::2]:
        template.add_rectangle(start, end, 1, stripe_color)
    for end in (1, -1):
        for lines in (
            build_rectangle(1, 0, 1),
            build_rectangle(1, 0.69, 0.59),
            build_rectangle(1, 0.9, 0.27),
        ):
            template.add_line(scale_points(lines, end, 1), line_color)
    template.add_line(build_ellipse(0, 0, 0.18, 0.27), line_color)
    return template


def generate_running_track(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(rng.jitter_value(1.9, 0.1))
    track_color = sample_mixture(
        rng, colors.sample_terracotta_color, colors.sample_terracotta_color, colors.sample_land_color
    )
    bend = build_ellipse(1 - 1 / template.aspect_ratio, 0, 1 / template.aspect_ratio, 1, -0.25, 0.25)
    polygon, inner = [*bend, *scale_points(bend, -1, -1)], rng.uniform(0.72, 0.88)
    infield = scale_points(polygon, 1 - (1 - inner) / template.aspect_ratio, inner)
    grass_color = colors.sample_grass_color(rng)
    template.add_polygon(polygon, track_color)
    template.add_polygon(
        infield,
        rng.choice([grass_color, grass_color, scale_color(track_color, 1.1), colors.sample_soil_color(rng)]),
    )
    template.add_line(
        [*infield, infield[0]], blend_colors(track_color, colors.sample_white(rng), rng.random())
    )
    template.add_rectangle(-0.56, 0.56, inner - 0.08, scale_color(grass_color, rng.jitter_value(1)))
    grandstand_half_length = rng.uniform(0.2, 0.7)
    template.create_background().add_rectangle(
        -grandstand_half_length, grandstand_half_length, 0.15, colors.sample_roof_color(rng), 0.06, 1.2
    )
    return template


def generate_baseball_diamond(rng: SceneRandom) -> ObjectTemplate:
    template, grass_color = ObjectTemplate(rng.jitter_value(1, 0.05)), colors.sample_grass_color(rng)
    infield_color = sample_mixture(rng, colors.sample_soil_color, colors.sample_terracotta_color)
    outfield = rng.uniform(3, 5)
    template.create_background().add_polygon(
        [(-1.2, -1.2), *build_ellipse(-1.2, -1.2, outfield, outfield, 0, 0.25)], grass_color
    )
    template.add_polygon(
        [(-1, -0.8), (-0.8, -1), *build_ellipse(-0.15, -0.15, 1.15, 1.15, -0.13, 0.38)], infield_color
    )
    if rng.sample_bernoulli(0.65):
        template.add_rectangle(-0.75, 0.3, 0.52, grass_color, v_center=-0.23)
        template.add_polygon(build_ellipse(-0.23, -0.23, 0.13, 0.13), infield_color)
    template.add_polygon(
        build_ellipse(-0.78, -0.78, 0.22, 0.22), scale_color(infield_color, rng.jitter_value(1.05, 0.1))
    )
    return template


def generate_pool(rng: SceneRandom) -> ObjectTemplate:
    template, water = ObjectTemplate(rng.uniform(1.2, 2.6)), colors.sample_pool_color(rng)
    polygon = build_rectangle(-1, 1, 1) if rng.sample_bernoulli(0.55) else sample_blob_polygon(rng, 0.35, 10)
    deck = sample_mixture(rng, colors.sample_white, colors.sample_soil_color, colors.sample_pavement_color)
    template.create_background().add_rectangle(
        -rng.uniform(1.1, 1.8), rng.uniform(1.1, 1.8), rng.uniform(1.2, 2), deck
    )
    template.add_polygon(polygon, water)
    template.add_polygon(scale_points(polygon, 0.6, 0.75, 0.2), scale_color(water, rng.uniform(0.8, 1)))
    return template


def generate_storage_tank(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(1)
    body_color = sample_mixture(rng, colors.sample_white, colors.sample_white, colors.sample_roof_color)
    height = rng.uniform(0.15, 1)
    if rng.sample_bernoulli(0.5):  # the wall, in an oblique view
        wall_color, offset = scale_color(body_color, rng.uniform(0.3, 1)), rng.uniform(0.1, 0.6)
        for u in (offset, offset / 2):
            template.add_polygon(build_ellipse(u, 0, 1, 1), wall_color, height * (1 - u))
    template.add_polygon(build_ellipse(0, 0, 1, 1), body_color, height)
    if rng.sample_bernoulli(0.3):  # a dome or a sphere, which darkens away from its highlight
        rim_gain, highlight_offset = rng.uniform(0.35, 0.9), rng.uniform(0, 0.6)
        for radius in (1, 0.9, 0.78, 0.64, 0.48, 0.3):
            template.add_polygon(
                build_ellipse(-highlight_offset * (1 - radius), 0, radius, radius),
                scale_color(body_color, 1.1 - (1.1 - rim_gain) * radius**2),
                height,
            )
        return template
    if rng.sample_bernoulli(0.4):  # a floating roof
        template.add_polygon(
            build_ellipse(0, 0, 0.88, 0.88),
            scale_color(body_color, rng.uniform(0.4, 1)),
            height * rng.random(),
        )
    else:
        for radius in (0.75, 0.45, 0.12):
            gain = rng.jitter_value(1, 0.06)
            template.add_polygon(
                build_ellipse(0, 0, radius, radius),
                scale_color(body_color, gain),
                height + 0.06 * (1 - radius),
            )
    template.add_line([(0, 0), (0.9, 0)], scale_color(body_color, rng.uniform(0.6, 1)), height)
    if rng.sample_bernoulli(0.4):  # rust and fittings
        template.add_random_details(rng, rng.randint(1, 8), (0.55, 0.55), body_color, height)
    return template


def generate_roundabout(rng: SceneRandom) -> ObjectTemplate:
    template, asphalt = ObjectTemplate(rng.jitter_value(1, 0.05)), colors.sample_pavement_color(rng)
    roads, road_count, half_width = template.create_background(), rng.randint(3, 5), rng.uniform(0.2, 0.5)
    for index in range(road_count):
        angle = math.tau * (index + rng.uniform(-0.15, 0.15)) / road_count
        cos, sin = math.cos(angle), math.sin(angle)
        roads.add_polygon(
            [(u * cos - v * sin, u * sin + v * cos) for u, v in build_rectangle(0, 9, half_width)], asphalt
        )
    island_radius = rng.uniform(0.35, 0.72)
    template.add_polygon(build_ellipse(0, 0, 1, 1), asphalt)
    template.add_polygon(
        build_ellipse(0, 0, island_radius + 0.07, island_radius + 0.07), colors.sample_pavement_color(rng)
    )
    template.add_polygon(
        build_ellipse(0, 0, island_radius, island_radius),
        sample_mixture(rng, colors.sample_grass_color, colors.sample_land_color),
    )
    template.add_polygon(
        scale_points(sample_blob_polygon(rng, 0.5), *[island_radius * rng.random()] * 2),
        colors.sample_land_color(rng),
        0.04,
    )
    return template


def generate_bridge(rng: SceneRandom) -> ObjectTemplate:
    template, asphalt = ObjectTemplate(rng.sample_log_uniform(1.2, 12)), colors.sample_pavement_color(rng)
    background, extent = template.create_background(), 5 * template.aspect_ratio
    bank = [
        (rng.jitter_value(0.9, 0.1) + v * v * rng.uniform(-0.4, 0.4), v * extent)
        for v in (-1, -0.4, 0, 0.4, 1)
    ]
    river = sample_mixture(
        rng, colors.sample_water_color, colors.sample_water_color, colors.sample_pavement_color
    )
    background.add_polygon([*bank, *((u - 1.8, v) for u, v in reversed(bank))], river)
    background.add_rectangle(-7, 7, 0.85, asphalt)
    height = rng.uniform(0.15, 0.6)
    template.add_rectangle(-1, 1, 1, colors.sample_gray(rng, 110, 230), height)
    template.add_rectangle(-1, 1, 0.8, scale_color(asphalt, rng.jitter_value(1.1)), height)
    template.add_line(
        [(-1, 0), (1, 0)], blend_colors(asphalt, colors.sample_white(rng), rng.random()), height
    )
    return template


def generate_jetty(rng: SceneRandom) -> ObjectTemplate:
    """Generate a pier with an end platform or with finger docks."""
    template = ObjectTemplate(rng.sample_log_uniform(2, 10))
    deck_color = sample_mixture(rng, colors.sample_soil_color, colors.sample_gray, colors.sample_white)
    half_width = rng.uniform(0.15, 0.45)
    template.create_background().add_polygon(
        scale_points(sample_blob_polygon(rng, 0.25), 1, 3 * template.aspect_ratio, -1.9),
        colors.sample_land_color(rng),
    )
    if rng.sample_bernoulli(0.5):
        template.add_rectangle(-1, 1, half_width, deck_color, 0.15, rng.uniform(-1, 1) * (1 - half_width))
        template.add_rectangle(
            1 - rng.uniform(1, 2.5) / template.aspect_ratio, 1, 1, colors.sample_roof_color(rng), 0.25
        )
        return template
    template.add_rectangle(-1, 1, half_width / 2, deck_color, 0.1)
    for start, end in split_interval(-0.8, 1, round(template.aspect_ratio * rng.uniform(1.5, 3))):
        template.add_rectangle(end - 0.2 * (end - start), end, 1, deck_color, 0.1)
        for side in (side for side in (0.58, -0.58) if rng.sample_bernoulli(0.4)):
            template.add_polygon(
                build_ellipse(0.6 * start + 0.4 * end, side, 0.3 * (end - start), 0.4),
                colors.sample_white(rng),
                0.12,
            )
    return template


def generate_house(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(rng.uniform(1.1, 2.4))
    roof_color = colors.sample_roof_color(rng)
    height = rng.uniform(0.25, 0.6)
    ridge = 1 - rng.choice([0, 1]) / template.aspect_ratio
    template.add_rectangle(-1, 1, 1, scale_color(roof_color, rng.jitter_value(0.85)), height)
    for side, gain in ((1, 1.05), (-1, rng.uniform(0.55, 0.85))):
        template.add_polygon(
            [(-1, side), (-ridge, 0), (ridge, 0), (1, side)], scale_color(roof_color, gain), height
        )
    template.add_random_details(rng, rng.randint(0, 3), (0.7, 0.6), roof_color, height)
    return template


def generate_solar_array(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(rng.sample_log_uniform(2, 15))
    panel_color = blend_colors(colors.sample_dark_color(rng), (50, 70, 130), rng.random())
    frame_color = blend_colors(panel_color, colors.sample_white(rng), rng.uniform(0.1, 0.6))
    template.add_rectangle(-1, 1, 1, panel_color, 0.25)
    template.add_line([(-1, 0), (1, 0)], frame_color, 0.25)
    for start, _ in split_interval(-1, 1, round(template.aspect_ratio * rng.uniform(0.7, 1.5))):
        template.add_line([(start, -1), (start, 1)], frame_color, 0.25)
    return template


CATEGORY_SPECS = {
    "tennis-court": CategorySpec(generate_tennis_court, (22, 170), max_group_size=6),
    "basketball-court": CategorySpec(generate_basketball_court, (26, 170), max_group_size=4),
    "soccer-field": CategorySpec(generate_football_pitch, (36, 400), max_group_size=2),
    "running-track": CategorySpec(generate_running_track, (36, 400)),
    "baseball-diamond": CategorySpec(generate_baseball_diamond, (18, 130)),
    "swimming-pool": CategorySpec(generate_pool, (10, 70), max_group_size=3),
    "storage-tank": CategorySpec(generate_storage_tank, (7, 130), max_group_size=24, spacing=0.9),
    "roundabout": CategorySpec(generate_roundabout, (16, 130)),
    "bridge": CategorySpec(generate_bridge, (14, 200), "any"),
    "jetty": CategorySpec(generate_jetty, (22, 250), "water", 3),
    "house": CategorySpec(generate_house, (12, 80), max_group_size=12),
    "solar-array": CategorySpec(generate_solar_array, (18, 160), max_group_size=12),
}
