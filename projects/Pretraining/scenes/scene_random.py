"""The scene generator's RNG. It draws thousands of scalars, for which `random` is 10x faster than NumPy."""

import random
from functools import cached_property

import numpy as np


class SceneRandom(random.Random):
    def sample_bernoulli(self, probability: float) -> bool:
        return self.random() < probability

    def sample_log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random()

    def jitter_value(self, value: float, fraction: float = 0.15) -> float:
        return value * self.uniform(1 - fraction, 1 + fraction)

    @cached_property
    def numpy_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.getrandbits(64))
