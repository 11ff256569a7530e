"""Progressive crop sizes: small crops converge fastest early in training, and large ones add context."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

GROWTH_FACTOR = 1.5


@dataclass(frozen=True)
class CropSchedule:
    """Uses each of `sizes`, in px, for `period` iterations, and the last one until the run ends.

    Stages are in iterations rather than fractions of the run, so crops grow only in long runs, and never
    shrink when `max_iter` changes. A step costs `(size / sizes[0]) ** 2`. The default is a constant size.
    """

    sizes: Sequence[int] = (1,)
    period: int = 1

    @classmethod
    def from_range(cls, first_size: int, required_size: float, max_size: int, period: int) -> "CropSchedule":
        """Grow by `GROWTH_FACTOR`, in multiples of 32 px, until `required_size` or `max_size` is reached."""
        sizes = [first_size]
        while sizes[-1] < min(required_size, max_size):
            sizes.append(min(max_size, 32 * round(sizes[-1] * GROWTH_FACTOR / 32)))
        return cls(tuple(sizes), period)

    def get_size(self, iteration: int) -> int:
        return self.sizes[min(iteration // self.period, len(self.sizes) - 1)]

    def compute_step_cost(self, iteration: int) -> float:
        return (self.get_size(iteration) / self.sizes[0]) ** 2

    def compute_total_cost(self, max_iter: int) -> float:
        """Return the summed cost of the iterations in `range(max_iter)`."""
        return sum(
            max(0, min(end, max_iter) - start) * self.compute_step_cost(start)
            for start, end in self._list_stages()
        )

    def count_iterations(self, total_cost: float) -> float:
        """The inverse of `compute_total_cost`."""
        start = max(start for start, _ in self._list_stages() if self.compute_total_cost(start) <= total_cost)
        return start + (total_cost - self.compute_total_cost(start)) / self.compute_step_cost(start)

    def _list_stages(self) -> list[tuple[int, float]]:
        starts = range(0, len(self.sizes) * self.period, self.period)
        return list(itertools.zip_longest(starts, starts[1:], fillvalue=math.inf))  # type: ignore[arg-type]


CONSTANT_CROP_SCHEDULE = CropSchedule()
