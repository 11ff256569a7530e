"""Raster files on disk: format detection, sidecar files and duplicate detection."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from pathlib import Path

from d2q.errors import UserError
from d2q.filesystem.atomic import compute_file_sha256

OPENCV_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".ppm", ".pgm")
IMAGE_SUFFIXES = (
    *OPENCV_SUFFIXES,
    *(".tif", ".tiff", ".jp2", ".j2k", ".ntf", ".nitf", ".nsf", ".img", ".vrt", ".bsq", ".bil", ".bip"),
)
OPENCV_DRIVERS = ("PNG", "JPEG", "BMP", "WEBP", "PNM")  # decoded in full by OpenCV
RAW_DRIVERS = ("ENVI", "EHdr")  # require a .hdr file
_RAW_SUFFIXES = ("", ".dat", ".raw", ".bin", ".envi")  # treated as images only if an ENVI header exists
_DRIVER_SIGNATURES = {
    "GTiff": rb"II[*+]\0|MM\0[*+]",
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "JP2OpenJPEG": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "NITF": rb"NITF|NSIF",
    "HFA": rb"EHFA_HEADER_TAG\0",
    "BMP": rb"BM",
    "WEBP": rb"RIFF....WEBP",
    "PNM": rb"P[2356]",
}
_EXTRACT_FRAMES_HINT = "extract its frames first, as with `ffmpeg -i VIDEO frame%05d.png`"
_CONVERT_HINT = "convert it to PNG or GeoTIFF first"
# Common non-image file types, with their descriptions for the error message. The first match is used.
_UNSUPPORTED_SIGNATURES = {
    rb"\Z": "empty",
    rb"....ftyp(heic|heix|mif1|avif)": f"a HEIF or AVIF image; {_CONVERT_HINT}",
    rb"....ftypcrx ": f"a camera raw image; {_CONVERT_HINT}",
    rb"RIFF....WAVE|....ftypM4A |ID3|fLaC": "an audio file",
    rb"RIFF....AVI |....(ftyp|moov|mdat)|\x1a\x45\xdf\xa3|FLV\x01|\0\0\x01[\xb3\xba]|\x30\x26\xb2\x75"
    rb"|(G.{187}){5}|(....G.{187}){5}": f"a video; {_EXTRACT_FRAMES_HINT}",
    rb"GIF8[79]a": f"a GIF image; {_CONVERT_HINT}",
    rb"%PDF": f"a PDF document; {_CONVERT_HINT}",
    rb"\x89HDF|CDF[\x01\x02\x05]": f"an HDF5 or netCDF file; {_CONVERT_HINT}",
    rb"SQLite format 3\0": f"a GeoPackage or another SQLite database; if it holds a raster, {_CONVERT_HINT}",
    rb"PK\x03\x04|\x1f\x8b|7z\xbc\xaf|Rar!": "a compressed archive; extract it first",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page, as a failed download leaves",
}


# Text sidecars, appended to the file name or to its stem. Masks and overviews are opened as rasters.
_NAME_SIDECAR_SUFFIXES = (".aux.xml", ".hdr")
_STEM_SIDECAR_SUFFIXES = (".wld", ".prj", ".tab", ".hdr", ".rpb", "_rpc.txt")


def _get_world_file_suffixes(suffix: str) -> list[str]:
    """Return the world file suffixes of an image suffix, such as .tfw and .tifw for .tif."""
    return [f".{suffix[1]}{suffix[-1]}w", f"{suffix}w"] if len(suffix) > 2 else []


_SIDECAR_SUFFIXES = (
    *_NAME_SIDECAR_SUFFIXES,
    *_STEM_SIDECAR_SUFFIXES,
    *(".msk", ".ovr", ".aux", ".rrd", ".ige", ".imd", ".stx", ".sta"),
    *(world for suffix in IMAGE_SUFFIXES for world in _get_world_file_suffixes(suffix)),
)


def filter_image_names(names: Collection[str]) -> list[str]:
    """Return the image names among the file names of one directory."""
    headers = {name[:-4] for name in names if name.lower().endswith(".hdr")}
    return [
        name
        for name in names
        if name.lower().endswith(IMAGE_SUFFIXES) or (headers and _is_raw_raster(name, headers))
    ]


def _is_raw_raster(name: str, headers: Collection[str]) -> bool:
    path = Path(name)
    return path.suffix.lower() in _RAW_SUFFIXES and (name in headers or path.stem in headers)


def detect_driver(path: Path) -> str:
    """Return the GDAL driver name for a file, from its signature rather than its suffix."""
    with path.open("rb") as file:
        prefix = file.read(1024)
    matches = (name for name, pattern in _DRIVER_SIGNATURES.items() if re.match(pattern, prefix, re.S))
    driver = next(matches, None)
    if driver in (None, "BMP", "PNM") and path.suffix.lower() not in (".bmp", ".ppm", ".pgm"):
        # Raw pixel data can start with the two-byte BMP or PNM signature.
        names = (name + suffix for name in (path.stem, path.name) for suffix in (".hdr", ".HDR"))
        for header in filter(Path.is_file, map(path.with_name, names)):
            return "ENVI" if b"ENVI" in header.read_bytes()[:16] else "EHdr"
    if driver is None and b"<vrtdataset" not in prefix.lower():
        for pattern, description in _UNSUPPORTED_SIGNATURES.items():
            if re.match(pattern, prefix, re.S):
                raise UserError(f"{path}: not an image that d2q reads; it is {description}")
        raise UserError(
            f"{path}: not a PNG, JPEG, BMP, WebP, PPM, TIFF, JPEG 2000, NITF, ERDAS, ENVI or VRT image"
        )
    return driver or "VRT"


def find_text_sidecars(image: Path) -> dict[str, Path]:
    """Return the existing text sidecars of `image`, keyed by the lowercase suffix after its stem."""
    stem, image_suffix = os.path.splitext(image)  # noqa: PTH122 (runs per image, and pathlib is slow)
    suffixes = [image_suffix + suffix for suffix in _NAME_SIDECAR_SUFFIXES]
    suffixes += [*_STEM_SIDECAR_SUFFIXES, *_get_world_file_suffixes(image_suffix.lower())]
    variants = dict.fromkeys(variant for suffix in suffixes for variant in (suffix, suffix.upper()))
    sidecars = {key.lower(): Path(stem + key) for key in variants if os.access(stem + key, os.F_OK)}
    if ".prj" in sidecars and any(image.with_suffix(suffix).exists() for suffix in (".shp", ".SHP")):
        del sidecars[".prj"]  # it belongs to the Shapefile
    return sidecars


def get_mask_path(image: Path) -> Path:
    return image.with_name(f"{image.name}.msk")


def get_overview_path(image: Path) -> Path:
    return image.with_name(f"{image.name}.ovr")


def list_raster_files(image: Path) -> list[Path]:
    """Return `image` and the sidecars that affect its pixel values or georeferencing."""
    return [image, *find_text_sidecars(image).values(), *filter(Path.exists, [get_mask_path(image)])]


def is_world_file(sidecar_suffix: str, image: Path) -> bool:
    return sidecar_suffix in (".wld", *_get_world_file_suffixes(image.suffix.lower()))


def is_sidecar(name: str) -> bool:
    return name.lower().endswith(_SIDECAR_SUFFIXES)


def find_duplicate_files(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each file that has a byte-identical copy in `paths` to the first file with its contents.

    Files are compared by size, then by one block, so few are read in full.
    """
    groups = [list(dict.fromkeys(paths))]
    key_functions: list[Callable[[Path], Hashable]] = [
        lambda path: path.stat().st_size,
        _hash_middle_block,
        compute_file_sha256,
    ]
    for compute_key in key_functions:
        buckets = defaultdict(list)
        for group_index, group in enumerate(groups):
            for path in group:
                buckets[group_index, compute_key(path)].append(path)
        groups = [group for group in buckets.values() if len(group) > 1]
    return {path: group[0] for group in groups for path in group}


def _hash_middle_block(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return hash(file.read(4096))
