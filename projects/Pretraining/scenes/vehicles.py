"""Templates of mobile objects: road vehicles, boats, aircraft and animals."""

from functools import partial

from projects.Pretraining.scenes import colors
from projects.Pretraining.scenes.colors import Color, sample_mixture, scale_color
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import (
    CategorySpec,
    ObjectTemplate,
    Points,
    build_ellipse,
    build_symmetric_polygon,
    scale_points,
    split_interval,
)


def _generate_body(rng: SceneRandom, aspect_ratio: float, color: Color, height: float) -> ObjectTemplate:
    template, front_half_width = ObjectTemplate(rng.jitter_value(aspect_ratio)), rng.uniform(0.5, 0.9)
    template.add_polygon(
        build_symmetric_polygon([(-1, rng.uniform(0.6, 0.95)), (-0.85, 1), (0.8, 1), (1, front_half_width)]),
        color,
        height,
    )
    return template


def generate_car(rng: SceneRandom, has_load_bed: bool = False) -> ObjectTemplate:
    color, window_color = colors.sample_paint_color(rng), colors.sample_dark_color(rng)
    template, windshield = (
        _generate_body(rng, 2.5 if has_load_bed else 2.25, color, 0.4),
        rng.uniform(0.38, 0.58),
    )
    rear = -0.1 if has_load_bed else rng.uniform(-0.9, -0.55)
    template.add_polygon(
        build_symmetric_polygon(
            [(rear, 0.65), (rear + 0.15, 0.85), (windshield - 0.1, 0.85), (windshield, 0.6)]
        ),
        window_color,
        0.5,
    )
    roof_start = rear + (0.06 if has_load_bed else rng.uniform(0.1, 0.3))
    template.add_rectangle(
        roof_start,
        windshield - rng.jitter_value(0.28),
        rng.jitter_value(0.72),
        scale_color(color, rng.jitter_value(1.08)),
        0.65,
    )
    if has_load_bed:
        template.add_rectangle(-0.92, -0.2, 0.72, scale_color(color, rng.uniform(0.2, 0.6)), 0.25)
    elif rng.sample_bernoulli(0.25):
        template.add_rectangle(-0.12, 0.08, 0.45, window_color, 0.65)
    if rng.sample_bernoulli(0.2):  # reflections, loads and damage
        template.add_random_details(rng, rng.randint(2, 8), (0.8, 0.7), colors.sample_gray(rng, 30, 230), 0.5)
    return template


def generate_van(rng: SceneRandom) -> ObjectTemplate:
    color = colors.sample_white(rng) if rng.sample_bernoulli(0.6) else colors.sample_paint_color(rng)
    template, windshield = _generate_body(rng, 2.7, color, 0.5), rng.uniform(0.68, 0.82)
    template.add_rectangle(0.3, windshield, 0.85, colors.sample_dark_color(rng), 0.7)
    template.add_rectangle(
        -0.98, windshield - rng.jitter_value(0.2), 0.9, scale_color(color, rng.jitter_value(1.03, 0.06)), 0.9
    )
    return template


def generate_bus(rng: SceneRandom) -> ObjectTemplate:
    color = sample_mixture(rng, colors.sample_white, colors.sample_white, colors.sample_saturated_color)
    template = _generate_body(rng, rng.uniform(3.6, 5), color, 1)
    if rng.sample_bernoulli(0.3):
        template.add_rectangle(-0.95, 0.8, 0.6, colors.sample_white(rng), 1.05)
    template.add_rectangle(0.88, 0.96, 0.75, colors.sample_dark_color(rng), 0.9)
    for start, end in split_interval(-0.85, 0.75, rng.randint(2, 4)):
        half_width = rng.uniform(0.2, 0.6)
        template.add_rectangle(
            start,
            start + (end - start) * half_width,
            half_width,
            scale_color(color, rng.uniform(0.55, 0.95)),
            1.1,
        )
    if rng.sample_bernoulli(0.4):  # roof equipment and livery
        template.add_random_details(rng, rng.randint(4, 14), (0.9, 0.7), colors.sample_paint_color(rng), 1)
    return template


def generate_truck(rng: SceneRandom, is_tanker: bool = False) -> ObjectTemplate:
    template = ObjectTemplate(rng.uniform(3, 7.5))
    cargo_color = sample_mixture(rng, colors.sample_white, colors.sample_paint_color)
    cab = 1 - rng.jitter_value(2.1) / template.aspect_ratio
    template.add_rectangle(-0.95, 0.95, 0.7, colors.sample_dark_color(rng), 0.3)
    template.add_polygon(
        build_symmetric_polygon([(cab, 0.9), (0.96, 0.9), (1, 0.65)]), colors.sample_paint_color(rng), 0.9
    )
    template.add_rectangle(0.55 + 0.45 * cab, 0.72 + 0.28 * cab, 0.75, colors.sample_dark_color(rng), 0.8)
    end = cab - rng.uniform(0.02, 0.1)
    if is_tanker:
        barrel = build_symmetric_polygon([(-1, 0.5), (-0.92, 1), (end - 0.08, 1), (end, 0.5)])
        for v_scale, gain in ((1, 0.7), (0.65, 0.9), (0.3, 1.1)):
            template.add_polygon(scale_points(barrel, 1, v_scale), scale_color(cargo_color, gain), gain)
        return template
    if rng.sample_bernoulli(0.2):  # a flatbed
        template.add_rectangle(-1, end, 1, colors.sample_roof_color(rng), 0.4)
        template.add_random_details(rng, rng.randint(0, 16), (0.7, 0.75), cargo_color, 0.7)
        return template
    template.add_rectangle(-1, end, 1, cargo_color, 1.2)
    if rng.sample_bernoulli(0.3):
        template.add_rectangle(-0.95, end - 0.05, 0.75, colors.sample_land_color(rng), 0.8)
    return template


def generate_trailer(rng: SceneRandom) -> ObjectTemplate:
    template, color = ObjectTemplate(rng.uniform(4.5, 6.5)), colors.sample_white(rng)
    template.add_rectangle(-1, 1, 1, scale_color(color, rng.uniform(0.75, 1)), 1.3)
    template.add_rectangle(-0.98, 0.98, 0.85, color, 1.3)
    if rng.sample_bernoulli(0.4):  # a refrigeration unit
        template.add_rectangle(0.93, 1, 0.7, colors.sample_gray(rng), 1.2)
    return template


def generate_container(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(rng.uniform(2.4, 6))
    color = sample_mixture(rng, colors.sample_saturated_color, colors.sample_terracotta_color)
    template.add_rectangle(-1, 1, 1, color, 1)
    for start, _ in split_interval(-1, 1, rng.randint(1, 9))[1:]:
        template.add_line([(start, -0.9), (start, 0.9)], scale_color(color, 0.8), 1)
    return template


def _generate_hull(
    rng: SceneRandom, aspect_ratio: float, bow_fraction: float, deck_color: Color, rim_color: Color
) -> tuple[ObjectTemplate, Points]:
    """Return a hull and its polygon. `bow_fraction` is the tapered fraction of the half-length."""
    template = ObjectTemplate(rng.jitter_value(aspect_ratio, 0.22))
    stern_half_width = rng.uniform(0.45, 0.95)
    bow_fraction = rng.jitter_value(bow_fraction, 0.3)
    curve = [
        (1 - bow_fraction, 1),
        (1 - bow_fraction * 0.55, 0.83),
        (1 - bow_fraction * 0.2, 0.45),
        (1, 0.04),
    ]
    polygon = build_symmetric_polygon([(-1, stern_half_width), (rng.uniform(-0.85, -0.45), 1), *curve])
    template.add_polygon(polygon, rim_color, 0.3)
    template.add_polygon(scale_points(polygon, 1 - 0.15 / template.aspect_ratio, 0.85), deck_color, 0.27)
    if rng.sample_bernoulli(0.15):
        wake, spread = template.create_background(), rng.uniform(0.5, 3)
        for _ in range(8):
            side, end = rng.uniform(-1, 1), -rng.uniform(1.3, 4)
            wake.add_line([(-0.9, side), (end, side * spread)], colors.sample_gray(rng, 90, 220))
    return template, polygon


def generate_motorboat(rng: SceneRandom) -> ObjectTemplate:
    color = colors.sample_white(rng) if rng.sample_bernoulli(0.75) else colors.sample_paint_color(rng)
    template, polygon = _generate_hull(rng, 3.1, 0.85, scale_color(color, rng.jitter_value(0.92)), color)
    template.add_rectangle(-0.9, rng.uniform(-0.6, -0.2), 0.6, colors.sample_roof_color(rng), 0.15)
    template.add_polygon(
        scale_points(polygon, 0.45, 0.72, rng.uniform(-0.1, 0.15)), colors.sample_dark_color(rng), 0.45
    )
    roof = color if rng.sample_bernoulli(0.6) else colors.sample_paint_color(rng)
    template.add_rectangle(rng.uniform(-0.55, -0.3), rng.uniform(0, 0.3), rng.jitter_value(0.62), roof, 0.6)
    template.add_random_details(rng, rng.randint(0, 3), (0.6, 0.4), color, 0.5)
    return template


def generate_sailboat(rng: SceneRandom) -> ObjectTemplate:
    deck_color = sample_mixture(rng, colors.sample_white, colors.sample_white, colors.sample_soil_color)
    template, polygon = _generate_hull(rng, 3.4, 1.05, deck_color, colors.sample_white(rng))
    template.add_polygon(scale_points(polygon, 0.45, 0.5), colors.sample_white(rng), 0.4)
    template.add_rectangle(-0.85, -0.5, 0.4, colors.sample_gray(rng), 0.15)
    template.add_rectangle(-0.6, 0.2, 0.12, colors.sample_saturated_color(rng), 0.7)
    return template


def generate_merchant_ship(rng: SceneRandom, cargo: str) -> ObjectTemplate:
    deck_color = sample_mixture(
        rng,
        colors.sample_terracotta_color,
        colors.sample_gray,
        colors.sample_grass_color,
        colors.sample_saturated_color,
    )
    template, _ = _generate_hull(rng, 6.2, 0.32, deck_color, colors.sample_paint_color(rng))
    hatch_color = colors.sample_roof_color(rng)
    for start, end in split_interval(
        -0.62, 0.72, rng.randint(7, 12) if cargo == "containers" else rng.randint(3, 8)
    ):
        end -= (end - start) * 0.18
        if cargo == "containers":
            for left, right in split_interval(-0.85, 0.85, 3):
                template.add_rectangle(
                    start,
                    end,
                    0.27,
                    colors.sample_paint_color(rng),
                    rng.jitter_value(0.5),
                    (left + right) / 2,
                )
        elif cargo == "bulk":
            template.add_rectangle(
                start,
                end,
                0.62,
                hatch_color if rng.sample_bernoulli(0.85) else colors.sample_dark_color(rng),
                0.36,
            )
        else:
            template.add_line([(start, -0.8), (start, 0.8)], scale_color(deck_color, 0.7), 0.3)
    if cargo == "oil":
        template.add_rectangle(-0.65, 0.85, 0.1, scale_color(deck_color, rng.choice([0.6, 1.4])), 0.36)
    template.add_rectangle(-0.88, rng.jitter_value(-0.72, 0.05), 0.65, colors.sample_white(rng), 0.7)
    template.add_rectangle(-0.74, -0.68, 0.95, colors.sample_white(rng), 0.8)
    template.add_random_details(rng, 5, (0.85, 0.5), deck_color, 0.4)
    return template


def generate_warship(rng: SceneRandom) -> ObjectTemplate:
    color = colors.sample_gray(rng, 70, 170)
    template, _ = _generate_hull(rng, 8, 0.8, color, scale_color(color, rng.jitter_value(1.15)))
    template.add_rectangle(-0.96, -0.65, 0.6, scale_color(color, 0.75), 0.27)
    template.add_line(
        build_ellipse(-0.8, 0, 0.45 / template.aspect_ratio, 0.45), colors.sample_white(rng), 0.27
    )
    for start, end in split_interval(-0.6, 0.5, rng.randint(2, 4)):
        template.add_rectangle(
            start,
            end - 0.06,
            rng.uniform(0.4, 0.8),
            scale_color(color, rng.jitter_value(1.15)),
            rng.jitter_value(0.6),
        )
    template.add_random_details(rng, 14, (0.65, 0.5), color, 0.65)
    return template


def generate_barge(rng: SceneRandom) -> ObjectTemplate:
    deck_color = sample_mixture(
        rng, colors.sample_terracotta_color, colors.sample_gray, colors.sample_dark_color
    )
    template = _generate_body(rng, rng.uniform(3, 7), deck_color, 0.2)
    for start, end in split_interval(-0.8, 0.85, rng.randint(1, 3)):
        template.add_rectangle(start, end - 0.05, 0.75, colors.sample_land_color(rng), 0.1)
    template.add_random_details(rng, 4, (0.85, 0.6), deck_color, 0.25)
    return template


def generate_airplane(
    rng: SceneRandom, aspect_ratio: float, sweep: float, chord: float, engine_counts: tuple[int, ...]
) -> ObjectTemplate:
    """`sweep` is the wing tip's offset behind the root and `chord` the root's length, in half-lengths."""
    template, fuselage_radius = (
        ObjectTemplate(rng.jitter_value(aspect_ratio)),
        rng.uniform(0.08, 0.13) * aspect_ratio,
    )
    color = sample_mixture(rng, colors.sample_white, colors.sample_white, colors.sample_gray)
    wing_color, front = scale_color(color, rng.uniform(0.7, 1)), rng.uniform(0.25, 0.5)
    tip, root = front - rng.jitter_value(sweep, 0.25), front - rng.jitter_value(chord)
    for engine in range(rng.choice(engine_counts)):
        v = 0.33 + 0.28 * engine
        u = front + (tip - front) * v
        for side in (v, -v):
            template.add_rectangle(
                u - 0.1, u + 0.17, 0.05, scale_color(color, rng.jitter_value(0.9)), 0.06, side
            )
    template.add_polygon(
        build_symmetric_polygon([(root, 0), (tip - rng.uniform(0.08, 0.2), 1), (tip, 1), (front, 0)]),
        wing_color,
        0.08,
    )
    span = rng.uniform(0.28, 0.42) * aspect_ratio
    template.add_polygon(
        build_symmetric_polygon([(-0.92, 0), (-1, span), (-0.88, span), (-0.75 + sweep / 5, 0)]),
        wing_color,
        0.09,
    )
    fuselage = build_symmetric_polygon(
        [
            (-0.98, fuselage_radius / 4),
            (-0.5, fuselage_radius),
            (0.72, fuselage_radius),
            (0.9, fuselage_radius * 0.65),
            (1, 0),
        ]
    )
    template.add_polygon(fuselage, scale_color(color, 0.85), 0.1)
    template.add_polygon(scale_points(fuselage, 0.98, 0.6), color, 0.13)
    template.add_rectangle(0.74, 0.82, fuselage_radius * 0.6, colors.sample_dark_color(rng), 0.12)
    template.add_rectangle(-0.98, -0.68, 0.025, colors.sample_paint_color(rng), 0.22)
    return template


def generate_light_plane(rng: SceneRandom) -> ObjectTemplate:
    """Generate a propeller plane: a short nose, straight wings and a tapering tail boom."""
    template = ObjectTemplate(rng.uniform(0.62, 0.95))
    color = colors.sample_white(rng) if rng.sample_bernoulli(0.8) else colors.sample_paint_color(rng)
    trim_color = rng.choice([color, color, colors.sample_paint_color(rng)])
    radius, front, chord = rng.uniform(0.08, 0.14), rng.uniform(0.4, 0.65), rng.uniform(0.3, 0.48)
    fuselage = [(-1, 0.015), (-0.1, radius * 0.85), (0.7, radius), (0.92, radius * 0.7), (1, 0.02)]
    template.add_polygon(build_symmetric_polygon(fuselage), trim_color, 0.1)
    span, tail_chord = rng.uniform(0.26, 0.4), rng.uniform(0.18, 0.3)
    tail = [(-0.97, 0), (-0.95, span), (-0.95 + 0.7 * tail_chord, span), (-0.95 + tail_chord, 0)]
    template.add_polygon(build_symmetric_polygon(tail), color, 0.1)
    taper = rng.uniform(0, 0.25) * chord
    wing = [(front - chord, 0.4), (front - chord + taper, 1), (front - taper * rng.random(), 1), (front, 0.4)]
    template.add_polygon(build_symmetric_polygon(wing), color, rng.uniform(0.08, 0.2))
    for side in (0.3, -0.3) if rng.sample_bernoulli(0.3) else ():  # twin engines
        template.add_rectangle(front - chord, front + 0.3, 0.06, trim_color, 0.14, side)
    cabin_color = sample_mixture(rng, colors.sample_dark_color, colors.sample_paint_color)
    template.add_rectangle(
        front - rng.choice([0, 0.1, chord]), front + 0.13, radius * 0.85, cabin_color, 0.15
    )
    return template


def generate_helicopter(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(rng.uniform(1.3, 3.5))
    color = sample_mixture(rng, colors.sample_paint_color, colors.sample_foliage_color)
    template.add_rectangle(-1, 0, 0.04 * template.aspect_ratio, color, 0.15)
    template.add_rectangle(-0.98, -0.88, 0.16 * template.aspect_ratio, color, 0.15)
    template.add_polygon(build_ellipse(0.42, 0, 0.58, 0.15 * template.aspect_ratio), color, 0.2)
    template.add_polygon(
        build_ellipse(0.78, 0, 0.14, 0.09 * template.aspect_ratio), colors.sample_dark_color(rng), 0.2
    )
    blade_color, extent = colors.sample_gray(rng, 25, 150), rng.uniform(0.45, 0.68)
    for side in (1, -1):
        template.add_line([(0.3 - extent, side), (0.3 + extent, -side)], blade_color, 0.25)
    return template


def generate_animal(rng: SceneRandom) -> ObjectTemplate:
    template = ObjectTemplate(rng.uniform(1.5, 3))
    color = sample_mixture(rng, colors.sample_paint_color, colors.sample_soil_color)
    template.add_polygon(build_ellipse(-0.25, 0, 0.75, 1), color, 0.8)
    template.add_polygon(
        build_ellipse(0.7, rng.uniform(-0.4, 0.4), 0.3, 0.5),
        scale_color(color, rng.sample_log_uniform(0.5, 1.2)),
        0.9,
    )
    return template


CATEGORY_SPECS = {
    "car": CategorySpec(generate_car, (9, 48), max_group_size=60),
    "pickup": CategorySpec(partial(generate_car, has_load_bed=True), (12, 50), max_group_size=12),
    "van": CategorySpec(generate_van, (10, 50), max_group_size=16),
    "bus": CategorySpec(generate_bus, (16, 90), max_group_size=30),
    "truck": CategorySpec(generate_truck, (16, 110), max_group_size=30),
    "tank-truck": CategorySpec(partial(generate_truck, is_tanker=True), (24, 110), max_group_size=8),
    "trailer": CategorySpec(generate_trailer, (18, 120), max_group_size=30),
    "container": CategorySpec(generate_container, (12, 70), max_group_size=30),
    "motorboat": CategorySpec(generate_motorboat, (8, 80), "water", 40),
    "sailboat": CategorySpec(generate_sailboat, (14, 80), "water", 24),
    "container-ship": CategorySpec(
        partial(generate_merchant_ship, cargo="containers"), (24, 400), "water", 3
    ),
    "bulk-carrier": CategorySpec(partial(generate_merchant_ship, cargo="bulk"), (20, 400), "water", 3),
    "oil-tanker": CategorySpec(partial(generate_merchant_ship, cargo="oil"), (20, 400), "water", 3),
    "warship": CategorySpec(generate_warship, (30, 400), "water", 4),
    "barge": CategorySpec(generate_barge, (16, 160), "water", 10),
    "airliner": CategorySpec(
        partial(generate_airplane, aspect_ratio=1.1, sweep=0.6, chord=0.48, engine_counts=(0, 1, 1, 2)),
        (16, 200),
        max_group_size=6,
        spacing=0.75,
    ),
    "turboprop": CategorySpec(
        partial(generate_airplane, aspect_ratio=0.85, sweep=0.08, chord=0.32, engine_counts=(0, 1, 2)),
        (14, 130),
        max_group_size=10,
        spacing=0.75,
    ),
    "light-plane": CategorySpec(generate_light_plane, (12, 70), max_group_size=16, spacing=0.7),
    "fighter": CategorySpec(
        partial(generate_airplane, aspect_ratio=1.5, sweep=0.8, chord=0.95, engine_counts=(0,)),
        (16, 90),
        max_group_size=10,
    ),
    "helicopter": CategorySpec(generate_helicopter, (18, 90), max_group_size=8),
    "animal": CategorySpec(generate_animal, (4, 24), max_group_size=20),
}
