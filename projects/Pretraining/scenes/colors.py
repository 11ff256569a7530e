"""Color distributions of objects and surfaces in aerial images."""

import colorsys
from collections.abc import Callable

from projects.Pretraining.scenes.scene_random import SceneRandom

Color = tuple[float, ...]  # RGB, 0 to 255


def scale_color(color: Color, factor: float) -> Color:
    return tuple(channel * factor for channel in color)


def blend_colors(color: Color, other: Color, fraction: float) -> Color:
    return tuple(a + fraction * (b - a) for a, b in zip(color, other, strict=True))


def sample_mixture(rng: SceneRandom, *samplers: Callable[[SceneRandom], Color]) -> Color:
    """Sample from one of `samplers`, chosen uniformly. Repeat a sampler to increase its weight."""
    return rng.choice(samplers)(rng)


def _sample_hsv_color(
    rng: SceneRandom, hue_range: tuple[int, int], max_saturation: float, value_range: tuple[int, int]
) -> Color:
    """Sample an RGB color from `hue_range` in degrees and `value_range` in [0, 255]."""
    saturation = max_saturation * rng.uniform(0.25, 1)
    return colorsys.hsv_to_rgb(rng.uniform(*hue_range) / 360 % 1, saturation, rng.uniform(*value_range))


def sample_gray(rng: SceneRandom, min_value: int = 60, max_value: int = 200) -> Color:
    return _sample_hsv_color(rng, (0, 360), 0.1, (min_value, max_value))


def sample_white(rng: SceneRandom) -> Color:
    return sample_gray(rng, 195, 255)


def sample_dark_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, (170, 260), 0.4, (15, 65))


def sample_saturated_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, rng.choice([(-15, 25), (195, 235), (0, 360)]), 0.85, (80, 230))


def sample_paint_color(rng: SceneRandom) -> Color:
    return sample_mixture(
        rng, sample_white, sample_white, sample_gray, sample_dark_color, sample_saturated_color
    )


def sample_soil_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, (15, 55), 0.45, (75, 205))


def sample_grass_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, (60, 140), 0.55, (55, 145))


def sample_foliage_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, (55, 160), 0.6, (35, 105))


def sample_pavement_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, rng.choice([(20, 60), (190, 260)]), 0.14, (50, 195))


def sample_water_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, (110, 230) if rng.sample_bernoulli(0.85) else (30, 90), 0.6, (22, 115))


def sample_terracotta_color(rng: SceneRandom) -> Color:
    return _sample_hsv_color(rng, (0, 30), 0.6, (100, 205))


def sample_pool_color(rng: SceneRandom) -> Color:
    return blend_colors(_sample_hsv_color(rng, (165, 215), 0.9, (120, 240)), (60, 170, 200), 0.3)


def sample_roof_color(rng: SceneRandom) -> Color:
    neutral = sample_gray, sample_gray, sample_pavement_color, sample_white
    return sample_mixture(rng, *neutral, sample_terracotta_color, sample_soil_color, sample_saturated_color)


def sample_land_color(rng: SceneRandom) -> Color:
    ground = [sample_soil_color] * 2 + [sample_grass_color] * 2 + [sample_pavement_color] * 3
    return sample_mixture(rng, *ground, sample_foliage_color, sample_roof_color)
