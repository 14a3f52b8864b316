"""Reads two-dimensional k-space and sampling points from NumPy files. Nothing is unpickled."""

import math
from pathlib import Path

import numpy as np

UNITS = ("radians", "cycles", "grid")
DEFAULT_SHAPE = (256, 256)
MAX_SIDE = 4096

_OTHER_FORMATS = {
    b"MATLAB": "a MATLAB file (scipy.io.loadmat reads it)",
    b"\x89HDF": "an HDF5 file (h5py reads it)",
    b"\x80": "a pickle, which could run code when loaded",
    b"\x1f\x8b": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}


class BadFile(ValueError):
    """The message names the file, the cause and the repair."""

    def __init__(self, path, cause):
        super().__init__(f"{path}: {cause}")


def read_array(path):
    """The finite numbers in a .npy file, or in a .npz file of one array, without axes of size 1."""
    try:
        with Path(path).open("rb") as file:
            _refuse_other_formats(path, file.read(32))
            file.seek(0)
            array = np.load(file, allow_pickle=False)
            if isinstance(array, np.lib.npyio.NpzFile):
                array = _only_array(path, array)
    except BadFile:
        raise
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror or error}).") from None
    except Exception as error:  # NumPy passes on those of zipfile, zlib and Python's parser.
        if "Object arrays" in str(error):
            cause = "holds Python objects, which are never unpickled. Save an array of numbers."
        else:
            cause = f"is damaged, cut short or too large ({error})."
        raise BadFile(path, cause) from None

    if array.dtype.names and set(array.dtype.names) == {"real", "imag"}:
        array = array["real"] + 1j * array["imag"]
    if array.dtype.kind not in "iufc":
        raise BadFile(path, f"holds values of type {array.dtype}. Save an array of numbers.")
    if array.size == 0:
        raise BadFile(path, f"holds an empty array of shape {array.shape}.")
    if not (finite := np.isfinite(array)).all():
        first = tuple(np.argwhere(~finite)[0].tolist())
        raise BadFile(path, f"the value at {first} is {array[first]}. All must be finite.")
    return array.squeeze().astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _refuse_other_formats(path, start):
    if not start.startswith((b"\x93NUMPY", b"PK")):
        known = (kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic))
        kind = next(known, "not a NumPy file" if start else "empty")
        raise BadFile(path, f"is {kind}. Save the array with numpy.save.")


def _only_array(path, archive):
    if len(archive.files) == 1 and isinstance(array := archive[archive.files[0]], np.ndarray):
        return array
    raise BadFile(path, f"is an archive of {archive.files}. Save the one array with numpy.save.")


def read_points(path, unit=None, shape=None):
    """Points as `(2, ...)` radians, the image's shape, and the unit that they were read in.

    The file may hold `(2, ...)`, `(..., 2)` or complex numbers k0 + i k1.
    """
    points = read_array(path)
    if np.iscomplexobj(points):
        points = np.stack([points.real, points.imag])
    elif points.ndim < 2 or (points.shape[0] == 2) == (points.shape[-1] == 2):
        raise BadFile(
            path,
            f"has shape {points.shape}, but points need exactly one axis of size 2, first or last: "
            "(2, M), (M, 2) or (spokes, samples, 2). The examples are two-dimensional.",
        )
    elif points.shape[-1] == 2:
        points = np.moveaxis(points, -1, 0)

    reach = np.abs(points).reshape(2, -1).max(axis=1)
    unit = unit or _evident_unit(path, reach.max())
    if shape is None:
        side = 2 * math.ceil(reach.max() - 1e-3)
        shape = (side, side) if unit == "grid" else DEFAULT_SHAPE
        if not 8 <= shape[0] <= MAX_SIDE:
            cause = f"in grid units its points imply an image of {side} pixels a side."
            raise BadFile(path, f"{cause} Check --unit, or give --size.")
    edge = {"radians": [math.pi] * 2, "cycles": [0.5] * 2, "grid": np.divide(shape, 2)}[unit]
    # Gradients overshoot a little; anything more would wrap around unnoticed.
    if (reach > 1.05 * np.asarray(edge)).any():
        raise BadFile(
            path,
            f"its points reach {reach.max():.4g}, but in the unit '{unit}' k-space ends at "
            f"±{min(edge):.4g}. Check --unit and --size, and centre the points on zero.",
        )
    return (points.T * math.pi / edge).T, shape, unit


def _evident_unit(path, reach):
    """Trajectories go to the edge of k-space, so a reach near one unit's edge names that unit."""
    if 0.45 <= reach <= 0.525:
        return "cycles"
    if 0.9 * math.pi <= reach <= 1.05 * math.pi:
        return "radians"
    if reach >= 8:
        return "grid"
    raise BadFile(
        path,
        f"its points reach {reach:.4g}, which does not show their unit. State it: --unit radians "
        "(edge at ±π), cycles (±0.5) or grid (± half the image size).",
    )


def read_samples(path, layout):
    """K-space as `(frames, coils, M)`, for points laid out as `(2, *layout)`."""
    kspace = _read_complex(path)
    count = math.prod(layout)
    # A flat list of points may go with k-space that keeps spokes and samples apart.
    spokes = (
        [kspace.shape[-2:]] if len(layout) == 1 and math.prod(kspace.shape[-2:]) == count else []
    )
    for sampled in (layout, (count,), *spokes):
        others = kspace.ndim - len(sampled)
        if 0 <= others <= 2 and kspace.shape[others:] == sampled:
            coils = kspace.shape[others - 1] if others else 1
            return kspace.reshape(-1, coils, count)
        if others == 1 and kspace.shape[:-1] == sampled:
            return kspace.reshape(count, -1).T[None]
    raise BadFile(
        path,
        f"has shape {kspace.shape}, which does not fit points laid out as {layout}. Expected "
        f"([frames,] [coils,] {', '.join(map(str, layout))}), or the coils last. "
        "K-space on a grid needs no --points.",
    )


def read_grid(path, coil_axis=None):
    """K-space as `(frames, coils, M)`, its points, and the image's shape, from a centred grid.

    Positions that are zero in every coil and frame count as not sampled.
    """
    kspace = _read_complex(path)
    if not 2 <= kspace.ndim <= 4:
        raise BadFile(
            path,
            f"has shape {kspace.shape}, but a grid is ([frames,] [coils,] rows, columns). "
            "Samples that are not on a grid need --points.",
        )
    if kspace.ndim > 2 and (coil_axis or _evident_coil_axis(path, kspace.shape[-3:])) == "last":
        kspace = np.moveaxis(kspace, -1, -3)
    kspace = kspace[(None,) * (4 - kspace.ndim)]
    shape = kspace.shape[2:]

    energy = np.square(np.abs(kspace)).sum(axis=(0, 1))
    peak = np.unravel_index(energy.argmax(), shape)
    if any(abs(index - n // 2) > n / 4 for index, n in zip(peak, shape, strict=True)):
        raise BadFile(
            path,
            f"is strongest at {tuple(map(int, peak))}, far from the centre of its grid {shape}. "
            "Centre it with numpy.fft.fftshift, or give --points if it is not on a grid.",
        )
    sampled = energy > 0
    points = [2 * np.pi * (i - n // 2) / n for i, n in zip(sampled.nonzero(), shape, strict=True)]
    return kspace[..., sampled], np.stack(points), shape


def _evident_coil_axis(path, sizes):
    if 2 * sizes[0] <= min(sizes[1:]):
        return "first"
    if 2 * sizes[2] <= min(sizes[:2]):
        return "last"
    raise BadFile(
        path,
        f"its axes {sizes} do not show which holds the coils. Say --coil-axis first or last. "
        "Samples that are not on a grid need --points.",
    )


def _read_complex(path):
    kspace = read_array(path)
    if not np.iscomplexobj(kspace):
        if kspace.ndim < 2 or kspace.shape[-1] != 2:
            raise BadFile(
                path,
                f"holds real numbers of shape {kspace.shape}, but k-space is complex. Save complex "
                "numbers, or real and imaginary parts along a last axis of size 2.",
            )
        kspace = kspace[..., 0] + 1j * kspace[..., 1]
    if not kspace.any():
        raise BadFile(path, "holds only zeros.")
    return kspace
