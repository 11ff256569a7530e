"""Grouping rasters into acquisitions, within each of which an object counts once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import pairwise, product
from pathlib import Path

from d2q.geometry.components import DisjointSet, IndexPair
from d2q.inference.batch.inputs import InputImage
from d2q.inference.batch.layout import SpatialLayout

# Seconds, between times on different dates. Midnight UTC is in the working day in Asia and Australia.
_MAX_TIME_GAP = 6 * 3600


def are_times_compatible(first: InputImage, second: InputImage) -> bool:
    """Whether the metadata allows that the two images show a moving object in the same position."""
    if (first.one_survey and second.one_survey) or not first.date or not second.date:
        return True
    if first.timestamp is None or second.timestamp is None:
        return first.date == second.date
    return first.date == second.date or abs(first.timestamp - second.timestamp) <= _MAX_TIME_GAP


def list_pairs_to_compare(layout: SpatialLayout) -> list[IndexPair]:
    """The overlapping pairs for which the pixels decide whether they are of one acquisition."""
    images = layout.images
    return [
        (first, second)
        for first, second in layout.overlapping_pairs
        if are_times_compatible(images[first], images[second])
        and not (images[first].one_survey and images[second].one_survey)
    ]


def assign_acquisitions(layout: SpatialLayout, comparisons: Mapping[IndexPair, bool | None]) -> list[int]:
    """The index of each image's acquisition. `comparisons` has a result for `list_pairs_to_compare`.

    Two images conflict if they overlap and differ in time or in pixels. Images are merged in the order of the
    evidence for it, as long as no acquisition holds a conflict: equal pixels, then time, then directory.
    """
    images = layout.images
    conflicts = [
        pair
        for pair in layout.overlapping_pairs
        if comparisons.get(pair) is False or not are_times_compatible(images[pair[0]], images[pair[1]])
    ]
    groups = DisjointSet(len(images), conflicts)
    directories = [Path(image.identity).parent for image in images]
    indices = [index for index in range(len(images)) if index not in layout.stacked_indices]

    _merge_first_fit(groups, [index for index in indices if images[index].one_survey])
    equal_pairs = [pair for pair, is_equal in comparisons.items() if is_equal]
    for pair in sorted(equal_pairs, key=lambda pair: (directories[pair[0]] != directories[pair[1]], pair)):
        groups.merge_sets(*pair)
    dated_indices = [index for index in indices if images[index].date]
    _merge_by_time(groups, {index: _get_time(images[index]) for index in dated_indices}, directories)
    for index_groups in (_group_by_directory(indices, directories), [indices]):
        dated_roots = set(map(groups.find_root, dated_indices))
        is_dated = {index: groups.find_root(index) in dated_roots for index in indices}
        for index_group in index_groups:
            undated = [index for index in index_group if not is_dated[index]]
            _merge_first_fit(groups, undated, [index for index in index_group if is_dated[index]])

    acquisitions = [0] * len(images)
    for acquisition, members in enumerate(groups.list_sets()):
        for index in members:
            acquisitions[index] = acquisition
    return acquisitions


def _merge_by_time(groups: DisjointSet, times: Mapping[int, float], directories: Sequence[Path]) -> None:
    """Single linkage on the time axis: the shortest gaps between consecutive times are closed first."""
    indices_by_time = defaultdict(list)
    for index, time in times.items():
        indices_by_time[time].append(index)
    representatives = {}
    for time, indices in indices_by_time.items():
        for index_group in _group_by_directory(indices, directories):
            _merge_first_fit(groups, index_group)
        representatives[time] = _merge_first_fit(groups, indices)
    edges = [
        (later - earlier, directories[first] != directories[second], earlier, first, second)
        for earlier, later in pairwise(sorted(representatives))
        for first, second in product(representatives[earlier], representatives[later])
    ]
    for *_, first, second in sorted(edges):
        groups.merge_sets(first, second)


def _merge_first_fit(groups: DisjointSet, indices: Iterable[int], targets: Iterable[int] = ()) -> list[int]:
    """Merge each index into the first set without a conflict, among `targets` and the indices before it.

    Returns one index of each resulting set.
    """
    representatives = list({groups.find_root(target): target for target in targets}.values())
    for index in indices:
        if not any(groups.merge_sets(representative, index) for representative in representatives):
            representatives.append(index)
    return representatives


def _group_by_directory(indices: Iterable[int], directories: Sequence[Path]) -> list[list[int]]:
    index_groups = defaultdict(list)
    for index in indices:
        index_groups[directories[index]].append(index)
    return list(index_groups.values())


def _get_time(image: InputImage) -> float:
    """POSIX seconds. A date without a time stands for its noon."""
    if image.timestamp is not None:
        return image.timestamp
    return datetime.fromisoformat(f"{image.date}T12:00Z").timestamp()
