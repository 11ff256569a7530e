"""Connected components of a graph. SciPy has them too, but takes half a second to import."""

from collections import defaultdict
from collections.abc import Iterable

type IndexPair = tuple[int, int]  # of two nodes; `SpatialLayout` puts the lower first


class DisjointSet:
    """Union-find over `range(count)`, in which two indices that are a `conflicts` pair never share a set."""

    def __init__(self, count: int, conflicts: Iterable[IndexPair] = ()) -> None:
        self._parents = list(range(count))
        self._conflicts: dict[int, set[int]] = defaultdict(set)  # between roots
        for first, second in conflicts:
            self._conflicts[first].add(second)
            self._conflicts[second].add(first)

    def find_root(self, index: int) -> int:
        while self._parents[index] != index:
            self._parents[index] = self._parents[self._parents[index]]
            index = self._parents[index]
        return index

    def merge_sets(self, first: int, second: int) -> bool:
        """Returns whether the two indices are in one set afterwards."""
        child, root = sorted(map(self.find_root, (first, second)), key=lambda key: len(self._conflicts[key]))
        if root in self._conflicts[child]:
            return False
        if child != root:
            self._parents[child] = root
            for other in self._conflicts.pop(child):
                self._conflicts[other].remove(child)
                self._conflicts[other].add(root)
                self._conflicts[root].add(other)
        return True

    def list_sets(self) -> list[list[int]]:
        """Each is sorted, and they are in the order of their first indices."""
        sets = defaultdict(list)
        for index in range(len(self._parents)):
            sets[self.find_root(index)].append(index)
        return list(sets.values())


def find_components(count: int, pairs: Iterable[IndexPair]) -> list[list[int]]:
    """The connected components of a graph over `range(count)`."""
    components = DisjointSet(count)
    for pair in pairs:
        components.merge_sets(*pair)
    return components.list_sets()
