"""Convert a model file's weights to fp16 for distribution: `pack_weights.py MODEL OUT`."""

import sys
from pathlib import Path

from d2q.serialization.saved_model import read_model_file, write_model_file

if __name__ == "__main__":
    input_path, output_path = map(Path, sys.argv[1:])
    metadata, weights = read_model_file(input_path)
    weights = {
        name: weight.half() if weight.is_floating_point() else weight for name, weight in weights.items()
    }
    if overflow_names := [name for name, weight in weights.items() if not weight.isfinite().all()]:
        sys.exit(f"error: the weight {overflow_names[0]} is not finite in fp16")
    write_model_file(output_path, "detector" if "card" in metadata else "matcher", metadata, weights)
