"""The rasters of an output directory of `d2q predict`, whose corrected results can serve as labels."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from d2q.filesystem.output_directory import MANIFEST_DIRECTORY_NAME


def list_prediction_inputs(directory: Path) -> list[Path]:
    """Return the existing rasters that have vector results in `directory`; none for any other directory."""
    database_uri = (directory.absolute() / MANIFEST_DIRECTORY_NAME / "record.sqlite").as_uri()
    query = "SELECT record FROM inputs WHERE format IN ('gpkg', 'geojson')"
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{database_uri}?mode=ro", uri=True)) as database:
        paths = {Path(json.loads(record)["path"]) for (record,) in database.execute(query)}
        return sorted(filter(Path.is_file, paths))
    return []
