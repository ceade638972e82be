"""Grey slices side by side, under headings."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from brain_data import Volume
from PIL import Image, ImageDraw


def png_path(name: str) -> Path:
    """For argparse. Only a .png file will do, so that a picture never replaces a scan."""
    if (path := Path(name)).suffix.lower() != ".png" or path.is_dir():
        raise argparse.ArgumentTypeError(f"must name a .png file, got {name}")
    return path


def draw_columns(path: Path, columns: Mapping[str, Sequence[Volume]]) -> None:
    """Each column has slices (X, Y) of one shape, with values from 0 to 1."""
    grey = np.hstack([np.vstack([np.rot90(each) for each in slices]) for slices in columns.values()])
    width, heading = 200, 24
    size = width * len(columns), width * len(columns) * grey.shape[0] // grey.shape[1]
    picture = Image.new("L", (size[0], heading + size[1]))
    picture.paste(Image.fromarray((grey.clip(0, 1) * 255).astype(np.uint8)).resize(size), (0, heading))
    for column, name in enumerate(columns):
        ImageDraw.Draw(picture).text((column * width + 8, 4), name, 255, font_size=14)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, "PNG")
    print(f"slices: {path}")
