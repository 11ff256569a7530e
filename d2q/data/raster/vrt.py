"""Validation of VRT mosaics of local files. GDAL receives the validated XML, never the file itself."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from d2q.data.parsers import read_xml
from d2q.data.raster.files import RAW_DRIVERS, detect_driver
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray

_MAX_NESTING_DEPTH = 4  # of nested VRTs
# The elements that gdalbuildvrt and gdal_translate write. Others can run code or reference files.
_ALLOWED_ELEMENTS = {
    *("vrtdataset", "srs", "geotransform", "gcplist", "gcp", "metadata", "mdi", "vrtrasterband", "maskband"),
    *("colorinterp", "colortable", "entry", "description", "nodatavalue", "hidenodatavalue"),
    *("unittype", "offset", "scale", "categorynames", "category"),
    *("simplesource", "complexsource", "averagedsource", "sourcefilename", "sourceband", "sourceproperties"),
    *("srcrect", "dstrect", "nodata", "usemaskband", "colortablecomponent", "scaleoffset", "scaleratio"),
    *("lut", "exponent", "srcmin", "srcmax", "dstmin", "dstmax", "clip"),
}
_IGNORED_ELEMENTS = ("histograms", "overviewlist", "overview", "gdalrasterattributetable", "openoptions")


class ValidatedVrt(NamedTuple):
    text: str  # with absolute paths
    sources: tuple[Path, ...]  # the files that hold its pixels
    is_band_stack: bool = False  # whether its bands have different sources
    # [N, 4]: left, top, right, bottom in px of the areas with a source; None if fully covered
    coverage: FloatArray | None = None


def load_vrt(path: Path) -> ValidatedVrt:
    stat = path.stat()
    return _load_vrt_cached(path.absolute(), (stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=16)
def _load_vrt_cached(path: Path, modification_times: object) -> ValidatedVrt:
    from d2q.data.raster.gdal import open_isolated_dataset

    vrt = _inline_nested_vrts(path, _MAX_NESTING_DEPTH)
    for source in vrt.sources:  # GDAL reads a corrupt source as zeros, and follows OVERVIEW_FILE
        open_isolated_dataset(source, detect_driver(source)).close()
    return vrt


def _inline_nested_vrts(path: Path, remaining_depth: int) -> ValidatedVrt:
    root = read_xml(path)
    if root is None or not remaining_depth:
        raise UserError(f"{path} is empty, or is nested more than {_MAX_NESTING_DEPTH} VRTs deep")
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if not _is_ignored_element(child)]
    resolved: dict[str, ValidatedVrt] = {}
    for element in root.iter():
        _check_element(path, element)
        if element.tag.lower() == "sourcefilename":
            name = (element.text or "").strip()
            if name not in resolved:
                attributes = {key.lower(): value for key, value in element.items()}
                is_relative = attributes.get("relativetovrt") == "1"
                resolved[name] = _resolve_source(path, name, is_relative, remaining_depth)
            element.text, element.attrib = resolved[name].text, {"relativeToVRT": "0"}
    sources = dict.fromkeys(source for vrt in resolved.values() for source in vrt.sources)
    bands = root.findall("VRTRasterBand")
    band_sources = {frozenset(element.text for element in band.iter("SourceFilename")) for band in bands}
    coverage = _compute_coverage(root, {source.text: source.coverage for source in resolved.values()})
    text = ElementTree.tostring(root, "unicode")
    return ValidatedVrt(text, tuple(sources), len(band_sources) > 1, coverage)


def _compute_coverage(
    root: ElementTree.Element, source_coverages: dict[str, FloatArray | None]
) -> FloatArray | None:
    """Compute `ValidatedVrt.coverage` from `source_coverages`, which is keyed by source text."""
    rectangles = []
    for source in root.iterfind("VRTRasterBand/*[SourceFilename]"):
        source_rectangle, target = (_parse_rectangle(source.find(tag)) for tag in ("SrcRect", "DstRect"))
        if source_rectangle is None or target is None:
            return None
        if (nested := source_coverages[source.findtext("SourceFilename", "")]) is None:
            nested = source_rectangle
        low, high = source_rectangle
        fractions = ((nested.reshape(-1, 2) - low) / (high - low)).clip(0, 1)
        rectangles.append((target[0] + fractions * (target[1] - target[0])).reshape(-1, 4))
    return np.unique(np.concatenate(rectangles), axis=0) if rectangles else None


def _parse_rectangle(element: ElementTree.Element | None) -> FloatArray | None:
    """Return the minimum and maximum corners `[2, 2]`, or None if missing, malformed or empty."""
    attributes = {} if element is None else element.attrib
    try:
        x, y, width, height = (float(attributes[name]) for name in ("xOff", "yOff", "xSize", "ySize"))
    except (KeyError, ValueError):
        return None
    rectangle = np.array([[x, y], [x + width, y + height]])
    return rectangle if np.isfinite(rectangle).all() and min(width, height) > 0 else None


def _is_ignored_element(element: ElementTree.Element) -> bool:
    if element.tag.lower() == "metadata":
        return list(element.attrib.values()) not in ([], ["RPC"], ["IMAGERY"])
    return element.tag.lower() in _IGNORED_ELEMENTS


def _check_element(path: Path, element: ElementTree.Element) -> None:
    """Reject unsupported elements. GDAL ignores case, and accepts attributes as elements."""
    unsupported = [element.tag] if element.tag.lower() not in _ALLOWED_ELEMENTS else []
    for key, value in element.items():
        if key.lower() == "sourcefilename" or (key.lower() == "subclass" and value != "VRTSourcedRasterBand"):
            unsupported.append(value)
    if unsupported:
        raise UserError(
            f"{path} uses {unsupported[-1][:80]}, but d2q reads only mosaics of simple sources, without "
            "pixel functions or warping; save it as a GeoTIFF with gdal_translate"
        )


def _resolve_source(vrt_path: Path, name: str, is_relative: bool, remaining_depth: int) -> ValidatedVrt:
    if "://" in name or name.lower().startswith(("/vsi", "<")):
        raise UserError(f"{vrt_path} references {name[:200]}, and d2q reads only local files")
    source = (vrt_path.parent / name if is_relative else Path(name)).absolute()
    if not source.is_file():
        raise UserError(f"{vrt_path} references {name[:200]}, which is not a file on this machine")
    driver = detect_driver(source)
    if driver == "VRT":
        return _inline_nested_vrts(source, remaining_depth - 1)
    with source.open("rb") as file:
        may_parse_as_xml = b"<" in file.read(1024).partition(b"\0")[0]
    if driver in RAW_DRIVERS or may_parse_as_xml:
        raise UserError(f"{vrt_path}: {source} cannot be a VRT source; save it as a GeoTIFF")
    return ValidatedVrt(str(source), (source,))
