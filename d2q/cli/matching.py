"""The commands `match` and `change`."""

from pathlib import Path
from typing import Annotated

import typer

from d2q.cli import options
from d2q.cli.formatting import format_table
from d2q.errors import UserError
from d2q.filesystem.atomic import escape_file_name
from d2q.weights import MATCHER_WEIGHTS_PATH


def match_images(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="[MODEL] IMAGE_A IMAGE_B",
            help="The reference image and another view of the same area, of any size. "
            "MODEL is a D²Former run's model.safetensors; by default, the pretrained one.",
        ),
    ],
    output_directory: options.OutputOption,
    warp: Annotated[bool, typer.Option("--warp", help="Also write image B warped onto image A.")] = False,
    results_path: Annotated[
        Path | None,
        typer.Option("--detections", metavar="RESULTS", help="Image B's predictions, to warp onto image A."),
    ] = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Match two images, and estimate the homography from the first to the second."""
    if len(files) not in (2, 3) or files[-2].suffix == ".safetensors":
        raise UserError(f"expected two images, optionally after a model; got {' '.join(map(str, files))}")
    model, image_a, image_b = [MATCHER_WEIGHTS_PATH, *files][-3:]

    from d2q.filesystem.output_directory import OutputDirectory
    from d2q.keypoints.alignment import writers
    from d2q.keypoints.alignment.result import NO_ALIGNMENT_MESSAGE
    from d2q.keypoints.matcher import Matcher

    detections = writers.read_scene_detections(results_path, image_b) if results_path else None
    with OutputDirectory(output_directory, "match", overwrite) as outputs:
        inputs = [image_a, image_b, *(results_path.glob("*") if results_path else ())]
        outputs.check_replaceable(previous_files := outputs.find_files(*writers.OUTPUT_PATTERNS), inputs)
        alignment = Matcher.load(model, device)(image_a, image_b)
        with outputs.stage_outputs(previous_files) as staging_directory:
            writers.write_alignment(staging_directory, alignment)
            if alignment and warp:
                writers.write_warped_image(staging_directory, alignment)
            if alignment and detections is not None:
                count = writers.write_warped_detections(staging_directory, alignment, detections, image_a)
                name = escape_file_name(image_a.name)
                print(f"{count:,} of {len(detections):,} detection(s) lie within {name}")
    if not alignment:
        raise UserError(f"{NO_ALIGNMENT_MESSAGE} between {image_a} and {image_b}")
    match_count = len(alignment.inliers)
    print(f"{alignment.inlier_count:,} inliers of {match_count:,} matches, written to {output_directory}")


def detect_changes(
    model: options.ModelPath,
    before: Annotated[Path, typer.Argument(help="The earlier image, of any size.")],
    after: Annotated[Path, typer.Argument(help="A later image of the same area.")],
    output_directory: options.OutputOption,
    min_score: options.MinScore = None,
    bands: options.Bands = None,
    value_range: options.ValueRange = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    trusted_config: options.TrustConfig = None,
) -> None:
    """Find the objects that appeared, disappeared or remained between two dates."""
    from d2q.change import OUTPUT_FILES, find_changes, write_changes
    from d2q.filesystem.output_directory import OutputDirectory
    from d2q.inference.detector import Detector
    from d2q.keypoints.matcher import Matcher

    band_indices, bounds = options.parse_bands(bands), options.parse_value_range(value_range)
    detector = Detector.load(
        model, device, bands=band_indices, value_range=bounds, trusted_config=trusted_config
    )
    with OutputDirectory(output_directory, "change", overwrite) as outputs:
        outputs.check_replaceable(OUTPUT_FILES, inputs=[before, after])
        changes = find_changes(detector, Matcher.load(device=device), before, after, min_score)
        with outputs.stage_outputs() as staging_directory:
            write_changes(staging_directory, changes)
    lines = format_table([list(map(str, row)) for row in changes.build_count_table()])
    print(*lines, f"Written to {output_directory}", sep="\n")
