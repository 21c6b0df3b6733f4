"""Folders of the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
DOCS = ROOT / "docs"
