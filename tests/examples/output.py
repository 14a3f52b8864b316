"""Reads what the examples print and draw."""

import re

from matplotlib.image import imread

from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def percentage(output, label):
    return float(re.search(rf"{label}: ([\d.]+)%", output)[1])


def table_rows(output):
    """The registry's rows, as dicts."""
    lines = [re.split(r"\s{2,}", line) for line in output.splitlines()]
    header = next(cells for cells in lines if cells[0] == "resource")
    rows = [dict(zip(header, cells, strict=True)) for cells in lines if len(cells) == len(header)]
    return rows[1:]


def assert_is_picture(path):
    assert imread(path)[..., :3].std() > 0.2
