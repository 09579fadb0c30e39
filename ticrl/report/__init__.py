"""Render the artifacts of a run directory as one self-contained HTML file."""

from ticrl.report.render import write_report

__all__ = ["write_report"]
