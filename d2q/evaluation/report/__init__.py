"""An evaluation as one self-contained HTML page."""

from d2q.evaluation.report.page import write_report

__all__ = ["write_report"]
