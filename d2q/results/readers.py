"""Reading results in any format that `d2q predict` writes, in image pixels."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from d2q.data.filesystem import normalize_scene_name
from d2q.data.formats.vector_projection import GeoreferencedExtent
from d2q.data.structures import Detections
from d2q.results.coco import COCO_DATASET_FILE_NAME, read_coco
from d2q.results.dota import has_result_files, read_results
from d2q.results.geopackage import GEOPACKAGE_FILE_NAME
from d2q.results.vector_reader import VectorResultReader
from d2q.results.yolo import YOLO_CLASSES_FILE_NAME, read_yolo

type SceneSource = Detections | Callable[[Path | None], Detections]  # or a reader that takes the image path


class ResultReader:
    """Reads a directory, a single file or a DOTA zip. For a scene in several formats, the first is used."""

    def __init__(self, path: Path, task: int = 1) -> None:
        self._sources: dict[str, SceneSource] = {}
        self._geopackage: VectorResultReader | None = None
        if not (files := _list_non_dota_files(path)) or has_result_files(path, task):
            self._sources.update(read_results(path, task).group_by_scene())
        for file in files:
            for name, source in self._open_file(file).items():
                self._sources.setdefault(name, source)

    def list_scene_names(self, images: Mapping[str, Path | None]) -> set[str]:
        """Return the scenes with results. A GeoPackage of other rasters covers the `images` it intersects."""
        names, layer = set(self._sources), self._geopackage
        if not layer or layer.has_acquisitions or layer.source_scene_names <= images.keys():
            return names
        non_empty = {name for name, detections in self.read_detections(images).items() if len(detections)}
        return (names - layer.source_scene_names) | non_empty or names

    def read_detections(self, images: Mapping[str, Path | None]) -> dict[str, Detections]:
        """Read the scenes in `images` that have results. `images` maps scene names to image paths.

        A GeoPackage of a single acquisition also gives results for any other image that it intersects.
        """
        results = {}
        for name, image in images.items():
            if (source := self._sources.get(name)) is not None:
                results[name] = source if isinstance(source, Detections) else source(image)
        if self._geopackage and not self._geopackage.has_acquisitions:
            for name, image in images.items():
                is_candidate = name not in results and image and GeoreferencedExtent.from_image(image)
                if is_candidate and len(detections := self._geopackage.read_scene(name, image)):
                    results[name] = detections
        return results

    def _open_file(self, path: Path) -> Mapping[str, SceneSource]:
        suffix, name = path.suffix.lower(), normalize_scene_name(path.stem)
        if suffix == ".txt":
            return {name: partial(read_yolo, path)}
        if suffix == ".json":
            return read_coco(path)
        if suffix == ".geojson":
            return {name: lambda image: VectorResultReader(path).read_scene(None, image)}
        self._geopackage = layer = VectorResultReader(path)
        return {name: partial(layer.read_scene, name) for name in sorted(layer.source_scene_names)}


def _list_non_dota_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in (".geojson", ".gpkg", ".json", ".txt") else []
    names = sorted(file.name for file in path.glob("[!.]*"))
    aggregate_file_names = (COCO_DATASET_FILE_NAME, GEOPACKAGE_FILE_NAME)
    selected = [name for name in names if name.endswith(".geojson") or name in aggregate_file_names]
    if YOLO_CLASSES_FILE_NAME in names:
        text_names = (name for name in names if name.endswith(".txt"))
        selected += [name for name in text_names if not name.lower().startswith(("task1_", "task2_"))]
    return [path / name for name in selected]
