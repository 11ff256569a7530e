"""Average precision as the DOTA devkit computes it, result and submission files, and the report."""

from d2q.evaluation.metrics import DetectionMetrics, score
from d2q.results.dota import read_results, write_results, write_submission

__all__ = ["DetectionMetrics", "read_results", "score", "write_results", "write_submission"]
