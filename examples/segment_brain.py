"""Trains a dilated 3-D network to segment a brain scan, on a GPU if there is one, and scores it on a held-out part."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from brain_data import Brain, Volume, dice, load_files, load_template, save_labels, with_channels
from networks import tissue_network
from pictures import png_path
from PIL import Image, ImageDraw
from tqdm import trange

import gpulayers as gl
from gpulayers.io import nifti


def train(model: gl.Module, brain: Brain, steps: int, rng: np.random.Generator) -> list[float]:
    """Returns each step's loss."""
    criterion = gl.CrossEntropyLoss()
    optimizer = gl.optim.Adam(model, lr=0.01, schedule=gl.optim.CosineSchedule(steps))
    losses = []
    for step in (bar := trange(steps, desc=f"training on {gl.get_backend()}", unit="step")):
        x, labels = map(gl.asarray, brain.patches(rng))
        logits = model(x)
        losses.append(criterion(logits, labels))
        optimizer.zero_grad()
        model.backward(x, criterion.backward(logits, labels), input_grad=False)
        optimizer.step()
        if step % 50 == 0:  # reading a loss waits for the device
            bar.set_postfix(loss=f"{float(losses[-1]):.3f}")
    return [float(loss) for loss in losses]


def segment(model: gl.Module, scan: Volume) -> Volume:
    classes: Volume = gl.predict_tiled(model, with_channels(scan), (128, 128, 128), progress=False).argmax(0)
    return classes


def fit_thresholds(scans: Volume, labels: Volume, classes: int) -> tuple[Volume, Volume]:
    """The baseline: (thresholds, the class between each two), tuned one at a time for the mean Dice."""
    edges = np.quantile(scans, np.linspace(0, 1, 257)[1:-1])
    counts = np.zeros((classes, len(edges) + 1))
    np.add.at(counts, (labels.ravel(), np.digitize(scans.ravel(), edges)), 1)
    present = np.flatnonzero(counts.sum(1))
    order = present[np.argsort(counts[present] @ np.arange(counts.shape[1]) / counts[present].sum(1))]
    below = np.pad(counts[order].cumsum(1), ((0, 0), (1, 0)))  # of each class, the voxels below each edge

    def score(cuts: list[int]) -> float:
        hits = np.diff(below[:, cuts]).diagonal()
        return float((2 * hits / (np.diff(below.sum(0)[cuts]) + below[:, -1]))[order > 0].sum())

    cuts = [0, *np.linspace(0, len(edges), len(order) + 1)[1:-1].astype(int).tolist(), len(edges) + 1]
    for index in [*range(1, len(order))] * 4:
        choices = range(max(cuts[index - 1], 1), min(cuts[index + 1], len(edges)) + 1)
        cuts = max(([*cuts[:index], cut, *cuts[index + 1 :]] for cut in choices), key=score)
    return edges[np.array(cuts[1:-1], int) - 1], order


def fit_baseline(scans: Volume, labels: Volume, classes: int) -> Callable[[Volume], Volume]:
    """Thresholds on the contrast for which they work best. `scans` is (draws, contrasts, X, Y, Z)."""
    labels = np.broadcast_to(labels, scans[:, 0].shape)
    fits = [fit_thresholds(contrast, labels, classes) for contrast in scans.swapaxes(0, 1)]

    def labelled(contrast: int, scan: Volume) -> Volume:
        thresholds, order = fits[contrast]
        return np.asarray(order[np.digitize(with_channels(scan)[contrast], thresholds)])

    scores = [np.nansum(dice(labelled(contrast, scans[0]), labels[0], classes)[1:]) for contrast in range(len(fits))]
    return functools.partial(labelled, int(np.argmax(scores)))


def draw_slices(path: Path, scan: Volume, segmentations: dict[str, Volume], classes: int) -> None:
    """Three coronal slices of the scan and of each segmentation, side by side."""
    colours = np.random.default_rng(0).integers(60, 256, (max(classes, 3), 3), np.uint8)
    colours[:3] = [(16, 18, 28), (224, 122, 63), (250, 240, 215)]
    grey = np.interp(scan, np.quantile(scan, [0.01, 0.995]), [0, 255]).astype(np.uint8)
    panels = {"scan": np.stack([grey] * 3, -1)} | {name: colours[labels] for name, labels in segmentations.items()}
    side, heading = 200, 24
    picture = Image.new("RGB", (side * len(panels), heading + 3 * side))
    for column, (name, volume) in enumerate(panels.items()):
        ImageDraw.Draw(picture).text((column * side + 8, 4), name, font_size=14)
        for row in range(3):
            panel = Image.fromarray(np.rot90(volume[:, scan.shape[1] * (2 * row + 1) // 8]))
            picture.paste(panel.resize((side, side), Image.Resampling.NEAREST), (column * side, heading + row * side))
    picture.save(path, "PNG")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--image", type=Path, nargs="+", help="your own contrasts, in NIfTI (default: the MNI template)"
    )
    parser.add_argument("--labels", type=Path, help="its NIfTI label volume; the lowest label is the background")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["auto", "cupy", "numpy"])
    parser.add_argument("--output", type=png_path, default=Path("out/segmentation.png"), help="the PNG of slices")
    parser.add_argument("--prediction", type=Path, help="the whole brain's labels (default: the PNG's name, .nii.gz)")
    arguments = parser.parse_args()
    if bool(arguments.image) != bool(arguments.labels):
        parser.error("--image and --labels go together")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    prediction = arguments.prediction or arguments.output.with_suffix(".nii.gz")
    try:
        gl.set_backend(arguments.backend or gl.get_backend())
        gl.seed(arguments.seed)
        brain = load_files(arguments.image, arguments.labels) if arguments.image else load_template()
        for path in (arguments.output, prediction):  # fails now, not after the training
            path.parent.mkdir(parents=True, exist_ok=True)
        nifti.check_output(prediction, [*arguments.image, arguments.labels] if arguments.image else [])
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")

    rng, classes = np.random.default_rng(arguments.seed), len(brain.classes)
    training, held_out = brain.split()
    model = tissue_network(classes, contrasts=len(with_channels(brain.image)))
    train(model, training, arguments.steps, rng)

    draws = 24 if brain.needs_noise else 1
    scans = np.stack([with_channels(training.scan(rng)) for _ in range(draws)])
    by_threshold = fit_baseline(scans, training.labels, classes)
    scores = []
    for _ in range(draws):
        scan = held_out.scan(rng)
        found = {"threshold": by_threshold(scan), "network": segment(model, scan)}
        scores.append([dice(labels, held_out.labels, classes) for labels in found.values()])
    print(f"{'held-out Dice':14}{'threshold':>10}{'network':>10}")
    for name, (baseline, network) in zip(brain.classes[1:], np.mean(scores, 0).T[1:], strict=True):
        print(f"{name:14}{baseline:10.3f}{network:10.3f}")
    draw_slices(arguments.output, with_channels(scan)[0], {"truth": held_out.labels, **found}, classes)
    save_labels(prediction, segment(model, brain.scan(rng)), brain)
    print(f"slices: {arguments.output}\nprediction: {prediction}")


if __name__ == "__main__":
    main()
