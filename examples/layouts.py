"""Works out what each axis of an array means, and asks where the arrays leave it open.

A layout has one letter for each axis longer than 1: "fcss" is (frames, coils, spokes, samples).
"""

import argparse
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from formats import BadFile, File

WORDS = {"f": "frames", "c": "coils", "s": "samples", "k": "coordinates", "z": "slices"}

# What is taken for granted where nothing else tells frames from coils. In NumPy the frames
# usually come first, and in MATLAB last.
_USUAL = re.compile("s+|f?cs+|f?s+c|s+cf")
# BART's axes: three of k-space, the coils, echoes at 5, time at 10 and 11, and slices at 13.
_BART_KSPACE = "sssc?f????ff?z??"


class Array(NamedTuple):
    file: File
    values: np.ndarray  # without axes of size 1
    layout: str | None  # if the user or the format states it

    def sizes(self, layout: str, letter: str) -> tuple[int, ...]:
        return tuple(n for n, each in zip(self.values.shape, layout, strict=True) if each == letter)

    def arranged(self, layout: str, order: str) -> np.ndarray:
        """With its axes in that order of letters, and one of size 1 for each that it lacks."""
        axes = sorted(range(len(layout)), key=lambda axis: order.index(layout[axis]))
        shape = [n for letter in order for n in self.sizes(layout, letter) or (1,)]
        return self.values.transpose(axes).reshape(shape)


def parse(text: str) -> str:
    """An argparse type: "frames,coils,samples" gives "fcs"."""
    letters = {word: letter for letter, word in WORDS.items()}
    words = text.lower().replace(",", " ").split()
    if not words or not set(words) <= letters.keys():
        raise argparse.ArgumentTypeError(f"takes a word for each axis, from {','.join(letters)}")
    return "".join(letters[word] for word in words)


def spell(layout: str) -> str:
    return ",".join(WORDS[letter] for letter in layout)


def of_bart(file: File, shape: tuple[int, ...], is_trajectory: bool = False) -> str:
    layout = _BART_KSPACE.ljust(len(shape), "?")[: len(shape)]
    long = [axis for axis, size in enumerate(shape) if size > 1]
    frames = [axis for axis in long if layout[axis] == "f"]
    if extra := [axis for axis in long if layout[axis] == "?"] + frames[:-1]:
        raise BadFile(
            file,
            f"has {shape[extra[0]]} entries along BART's dimension {extra[0]}, but the demo takes "
            f"one series of frames. Pick one with `bart slice {extra[0]} 0`.",
        )
    return "k" + layout[1:] if is_trajectory else layout


def squeezed(file: File, values: np.ndarray, layout: str | None, slice_index: int | None) -> Array:
    """Without axes of size 1, which `layout` may name or omit, and with one of its slices."""
    if layout and len(layout) == values.ndim:
        layout = "".join(letter for letter, n in zip(layout, values.shape, strict=True) if n > 1)
    values = values.squeeze()
    if layout is not None and len(layout) != values.ndim:
        raise BadFile(file, f"has shape {values.shape}, but {len(layout)} axes were named.")
    if layout and "z" in layout:
        axis = layout.index("z")
        values = values.take(choose_slice(file, range(values.shape[axis]), slice_index), axis)
        layout = layout.replace("z", "", 1)
    return Array(file, values, layout)


def choose_slice(file: File, slices: Sequence[int], index: int | None) -> int:
    if index is None and len(slices) == 1:
        return slices[0]
    if index is None or index not in slices:
        raise BadFile(
            file,
            f"holds slices {slices[0]} to {slices[-1]}, each with coil maps of its own. "
            "Pick one with --slice.",
        )
    return index


def _layouts(array: Array, letters: str) -> list[str]:
    """Those that the array could have: with samples, and with any other letter at most once."""
    if array.values.ndim > 6:
        return []
    every = map("".join, itertools.product(letters, repeat=array.values.ndim))
    return [
        layout
        for layout in every
        if array.layout in (None, layout)
        and "s" in layout
        and all(layout.count(letter) <= 1 for letter in "fck")
    ]


def _has_samples_together(layout: str) -> bool:
    return "s" * layout.count("s") in layout


def _point_layouts(points: Array) -> list[str]:
    layouts = [
        each
        for each in _layouts(points, "skf")
        if points.sizes(each, "k") in [(2,), (3,)]
        and (points.layout or _has_samples_together(each))
    ]
    if not layouts:
        raise BadFile(
            points.file,
            f"has shape {points.values.shape}, but points need an axis of 2 or 3 coordinates "
            "before or after their samples: (2, M), (spokes, samples, 3) or (frames, 2, M). "
            "Check --point-axes, if you gave it.",
        )
    return [each for each in layouts if _is_mostly_samples(points, each)] or layouts


def _is_mostly_samples(array: Array, layout: str) -> bool:
    return math.prod(array.sizes(layout, "f")) < math.prod(array.sizes(layout, "s"))


def of_points(points: Array) -> str:
    """The layout of points that come without k-space."""
    layouts = _point_layouts(points)
    # Frames next to the samples cannot be told from spokes, and count as those.
    likely = [each for each in layouts if "f" not in each or each.replace("f", "s") not in layouts]
    if len(likely) > 1:
        raise _question(points, [f"--point-axes {spell(each)}" for each in layouts])
    return likely[0]


def of_samples(kspace: Array, points: Array) -> tuple[str, str]:
    """The layouts of k-space and of its points."""
    pairs = [
        (own, theirs)
        for theirs in _point_layouts(points)
        for own in _layouts(kspace, "scf")
        if _same_samples(kspace.sizes(own, "s"), points.sizes(theirs, "s"))
        and points.sizes(theirs, "f") in [(), kspace.sizes(own, "f")]
    ]
    if not pairs:
        raise BadFile(
            kspace.file,
            f"has shape {kspace.values.shape}, which does not fit points of shape "
            f"{points.values.shape}. Both need the same samples, in the same order; k-space may "
            "add coils and frames. Check --axes and --point-axes, if you gave them. "
            "K-space on a grid needs no --points.",
        )

    def is_likely(own: str, theirs: str) -> bool:
        if kspace.layout:
            return True
        if not _has_samples_together(own):
            return False
        if "f" not in theirs:
            return _is_usual(kspace, own)
        if (own.index("f") < own.index("s")) != (theirs.index("f") < theirs.index("s")):
            return False
        if theirs.count("s") > 1:
            return True
        # Whatever fits as frames of a flat list of samples also fits as the spokes of one frame.
        merged = own.replace("f", "s"), theirs.replace("f", "s")
        is_usual_as_spokes = merged in pairs and _is_usual(kspace, merged[0])
        return not is_usual_as_spokes and not _is_straight(points.arranged(theirs, "fks")[0])

    likely = [pair for pair in pairs if is_likely(*pair)]
    if len(likely) != 1:
        pairs.sort(key=lambda pair: pair not in likely)
        choices = [f"--axes {spell(own)} --point-axes {spell(theirs)}" for own, theirs in pairs]
        if len({own for own, _ in pairs}) == len(pairs):
            choices = [f"--axes {spell(own)}" for own, _ in pairs]
        if not likely:
            choices.append("or save both with their samples in the same order")
        raise _question(kspace, choices)
    return likely[0]


def _is_straight(points: np.ndarray) -> bool:
    """Whether these points, `(d, M)`, are one spoke, and so hardly a frame."""
    spread = np.linalg.eigvalsh(np.cov(points))
    return bool(spread[-2] < 1e-4 * spread[-1])


def _same_samples(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Either may be a flat list of what the other keeps apart, as spokes and samples."""
    return one == other or (1 in (len(one), len(other)) and math.prod(one) == math.prod(other))


def _is_usual(kspace: Array, layout: str) -> bool:
    # With as many frames as coils, not even the counts that the demo prints would show a swap.
    equally_many = kspace.sizes(layout, "f") == kspace.sizes(layout, "c")
    return bool(_USUAL.fullmatch(layout)) or (equally_many and _has_samples_together(layout))


def of_grid(kspace: Array, coil_axis: str | None) -> str:
    """The layout of centred k-space on a grid. `coil_axis` is "first", "last" or None."""
    layouts = [each for each in _layouts(kspace, "scf") if each.count("s") in (2, 3)]
    layouts = [each for each in layouts if kspace.layout or _has_samples_together(each)]
    if coil_axis:
        pattern = "cs" if coil_axis == "first" else "sc"
        layouts = [each for each in layouts if pattern in each or each == "ss"]
    if not layouts:
        raise BadFile(
            kspace.file,
            f"has shape {kspace.values.shape}, but a grid has two or three axes of samples next to "
            "each other, and may add coils and frames. Samples off the grid need --points.",
        )
    if len(layouts) == 1:
        return layouts[0]
    peaked = [_peaks_in_the_middle(kspace.values, axis) for axis in range(kspace.values.ndim)]

    def is_likely(layout: str) -> bool:
        if not _is_usual(kspace, layout) or ("f" in layout and peaked[layout.index("f")]):
            return False
        if layout.count("s") == 3:
            return all(peaked[axis] for axis, letter in enumerate(layout) if letter == "s")
        coils = math.prod(kspace.sizes(layout, "c"))
        return bool(coil_axis) or 2 * coils <= min(kspace.sizes(layout, "s"))

    likely = [each for each in layouts if is_likely(each)]
    if len(likely) != 1:
        choices = [f"--axes {spell(each)}" for each in likely or layouts]
        raise _question(kspace, [*choices, "--points FILE, if the samples are not on a grid"])
    return likely[0]


def _peaks_in_the_middle(values: np.ndarray, axis: int) -> bool:
    """As the signal does along an axis of k-space, and hardly from coil to coil or over time."""
    profile = np.abs(values).max(tuple(other for other in range(values.ndim) if other != axis))
    off_centre = abs(profile.argmax() - len(profile) // 2)
    return off_centre <= len(profile) / 4 and profile.max() > 3 * max(profile[0], profile[-1])


def _question(array: Array, choices: list[str]) -> BadFile:
    cause = f"its shape {array.values.shape} does not show what each axis means. Say which it is:"
    return BadFile(array.file, "\n  ".join([cause, *choices]))
