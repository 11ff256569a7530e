"""Content-based format detection and reading of the label files in a directory."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from d2q.data.diagnostics import Diagnostic, DiagnosticCollector
from d2q.data.filesystem import normalize_scene_name
from d2q.data.formats import coco, dota, label_studio, labelme, vector, voc, yolo
from d2q.data.formats.annotations import MULTI_IMAGE_FORMATS, AnnotationSource, ImageAnnotations
from d2q.data.formats.text_fields import detect_text_format
from d2q.data.formats.vector import VECTOR_SUFFIXES, VectorFeatures, read_layers
from d2q.data.formats.yolo import YoloClassNames, find_class_names, read_class_names
from d2q.data.loading.label_layers import LabelLayer
from d2q.data.loading.layout import DirectoryListing, is_auxiliary_file
from d2q.data.parsers import read_json
from d2q.data.split_names import infer_sibling_splits, parse_split_name
from d2q.errors import UserError

_DOTA_RESULT_FILE_PATTERN = re.compile(r"task[12]_.*\.txt")
_LABEL_KEYWORD_PATTERN = re.compile(
    rb'"(images|annotations|categories|shapes|features|geometry)"|<annotation|<HRSC_Image'
)
_FORMAT_SAMPLE_SIZE = 9  # the number of files that vote on a directory's text format


@dataclass
class LabelFileReader:
    diagnostics: DiagnosticCollector
    image_stems: set[str]  # lowercase stems and file names
    class_field: str | None = None
    box_angle: str | None = None
    yolo_class_names: YoloClassNames | None = None
    single_class: str | None = None
    layers: list[LabelLayer] = field(default_factory=list)

    def read_directory(self, directory: DirectoryListing) -> Iterator[AnnotationSource]:
        """Yield the sources that pair with images by name, and append vector layers to `self.layers`."""
        names = [
            name
            for name in directory.label_file_names
            if self._has_image(name) or not is_auxiliary_file(name)
        ]
        text_names = [name for name in names if name.lower().endswith(".txt")]
        result_names = [name for name in text_names if _DOTA_RESULT_FILE_PATTERN.fullmatch(name.lower())]
        self._report_unknown_files(directory.path / name for name in result_names)
        yield from self._read_text_files(directory, [name for name in text_names if name not in result_names])
        paths = [directory.path / name for name in names if not name.lower().endswith(".txt")]
        splits = infer_sibling_splits(path.stem for path in paths if not self._has_image(path.name))
        for path in paths:
            with self.diagnostics.capture_errors("malformed-label"):
                for source in self._read_document(path):
                    if isinstance(source, VectorFeatures):
                        split = parse_split_name(source.name) or splits.get(path.stem) or directory.split
                        layer = LabelLayer(
                            source, directory.directory_parts, split, self.class_field, self.single_class
                        )
                        self.layers.append(layer)
                    elif source.format in MULTI_IMAGE_FORMATS and not source.split:
                        yield source._replace(split=splits.get(path.stem))
                    else:
                        yield source

    def _report_unknown_files(self, paths: Iterable[Path]) -> None:
        self.diagnostics += [Diagnostic("unknown-file", str(path)) for path in paths]

    def _has_image(self, name: str) -> bool:
        return normalize_scene_name(name.rpartition(".")[0]).lower() in self.image_stems

    def _read_text_files(self, directory: DirectoryListing, names: list[str]) -> Iterator[AnnotationSource]:
        text_format = self._detect_text_format(directory, names) if names else None
        paths = [directory.path / name for name in names]
        if text_format == "yolo":
            class_names = self.yolo_class_names or find_class_names(directory.path)
            declared = tuple(filter(None, class_names or ()))
            for path in paths:
                read_file = partial(yolo.read_yolo, path, class_names)
                yield AnnotationSource(path, "yolo", read_file, class_names=declared)
        elif text_format == "dota":
            unescaped_names = _find_unescaped_class_names(directory.path)
            declared = tuple(filter(None, self.yolo_class_names or ()))
            for path in paths:
                read_file = partial(_read_dota, path, unescaped_names)
                yield AnnotationSource(path, "dota", read_file, class_names=declared)
        else:
            self._report_unknown_files(paths)

    def _detect_text_format(self, directory: DirectoryListing, names: list[str]) -> str | None:
        if self.yolo_class_names:
            is_dota = "labelTxt" in directory.path.parts and "labelTxt" not in directory.directory_parts
            return "dota" if is_dota else "yolo"
        parts = (directory.path.absolute().name, *directory.directory_parts)
        if any("labeltxt" in part.lower() for part in parts):
            return "dota"
        votes: Counter[str] = Counter()
        for name in names:
            with (directory.path / name).open(encoding="utf-8-sig", errors="replace") as file:
                votes.update(filter(None, [detect_text_format(file.read(2000))]))
            if votes.total() == _FORMAT_SAMPLE_SIZE:
                break
        if votes:
            return votes.most_common(1)[0][0]
        if any(map(self._has_image, names)):  # all empty, or all malformed, which the reader will report
            return "yolo" if "labels" in directory.directory_parts else "dota"
        return None

    def _read_document(self, path: Path) -> Sequence[AnnotationSource | VectorFeatures]:
        if path.suffix.lower() in VECTOR_SUFFIXES:
            sources: Sequence[AnnotationSource | VectorFeatures] | None = read_layers(path) or None
        else:
            try:
                if path.suffix.lower() == ".xml":
                    sources = voc.read_voc(path, self.class_field, self.box_angle)
                else:
                    sources = self._read_json_document(path)
            except UserError:
                if self._has_image(path.name) or _contains_label_keyword(path):
                    raise
                sources = None  # not a label file
        self._report_unknown_files([path] if sources is None else [])
        return sources or []

    def _read_json_document(self, path: Path) -> Sequence[AnnotationSource | VectorFeatures] | None:
        document = read_json(path)
        if document is None:
            return [AnnotationSource(path, "labelme", ImageAnnotations().get_annotations)]
        if vector.is_geojson(document):
            return [vector.read_geojson(path, document)]
        if isinstance(document, dict) and "shapes" in document:
            return labelme.read_labelme(path, document, self.box_angle)
        if isinstance(document, dict) and {"images", "categories"} <= document.keys():
            return coco.read_coco(path, document, self.box_angle)
        if label_studio.is_label_studio(document):
            return label_studio.read_label_studio(path, document)
        return None


def _contains_label_keyword(path: Path) -> bool:
    return bool(_LABEL_KEYWORD_PATTERN.search(path.read_bytes().replace(b"\0", b"")))  # also in UTF-16


def _find_unescaped_class_names(directory: Path) -> dict[str, str]:
    """Map escaped to original class names, from the list that `convert` and `split` write."""
    for parent in [directory.absolute(), *list(directory.absolute().parents)[:2]]:
        if (path := parent / dota.CLASS_NAMES_FILE_NAME).is_file():
            return {dota.escape_class_name(name): name for name in read_class_names(path)}
    return {}


def _read_dota(path: Path, unescaped_names: dict[str, str], image: Path | None) -> ImageAnnotations:
    return dota.read_dota(path, unescaped_names)
