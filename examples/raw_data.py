"""Reads a scanner's raw data in ISMRMRD, where each readout says where and when it was taken."""

import collections
from typing import TYPE_CHECKING

import formats
import layouts
import numpy as np
import readers
from formats import BadFile, File
from readers import Hints, Scan

if TYPE_CHECKING:
    from ismrmrd import Acquisition
    from ismrmrd.xsd import encodingType as Encoding

_NOT_IMAGING = (
    "ACQ_IS_NOISE_MEASUREMENT",
    "ACQ_IS_NAVIGATION_DATA",
    "ACQ_IS_PHASECORR_DATA",
    "ACQ_IS_HPFEEDBACK_DATA",
    "ACQ_IS_DUMMYSCAN_DATA",
    "ACQ_IS_RTFEEDBACK_DATA",
    "ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA",
    "ACQ_IS_PHASE_STABILIZATION_REFERENCE",
    "ACQ_IS_PHASE_STABILIZATION",
)


def find_group(file: File) -> str | None:
    """The group of readouts that `file` means, or None if it means a plain array."""
    if formats.format_of(file) != "hdf5":
        return None
    with formats.reading(file):
        import h5py

        with h5py.File(file.path, "r") as content:
            groups = [
                name
                for name, item in content.items()
                if isinstance(item, h5py.Group) and {"xml", "data"} <= item.keys()
            ]
            names_array = file.name and isinstance(content.get(file.name), h5py.Dataset)
    return formats.choose(file, groups) if groups and not names_array else None


def read(file: File, group: str, points_file: File | None, hints: Hints) -> Scan:
    """Repetitions, cardiac phases, contrasts and sets become frames; averages add samples."""
    if hints.axes or hints.coil_axis or points_file:
        raise BadFile(
            file,
            "is ISMRMRD, which states its own axes and points. "
            "Leave out --axes, --coil-axis and --points.",
        )
    with formats.reading(file):
        import ismrmrd

        with ismrmrd.File(str(file.path), "r") as content:
            encoding = content[group].header.encoding[0]
            readouts = content[group].acquisitions[:]

    flags = [getattr(ismrmrd, name) for name in _NOT_IMAGING]
    readouts = [
        r for r in readouts if r.encoding_space_ref == 0 and not any(map(r.is_flag_set, flags))
    ]
    if not readouts:
        raise BadFile(file, "holds no readouts of an image, only noise, navigators or the like.")
    index = layouts.choose_slice(file, sorted({r.idx.slice for r in readouts}), hints.slice)
    readouts = [r for r in readouts if r.idx.slice == index]

    # Lines from a separate calibration scan have another contrast, and must not enter the image.
    mode = encoding.parallelImaging and encoding.parallelImaging.calibrationMode
    if mode and mode.value in ("separate", "external"):
        reference = [r for r in readouts if r.is_flag_set(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)]
        imaging = [r for r in readouts if not r.is_flag_set(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)]
        if reference and imaging:
            scan = _scan(file, encoding, imaging, hints)
            scan.reference = _scan(file, encoding, reference, hints)
            return scan
    return _scan(file, encoding, readouts, hints)


def _scan(file: File, encoding: "Encoding", readouts: "list[Acquisition]", hints: Hints) -> Scan:
    on_grid = encoding.trajectory.value == "cartesian"
    if on_grid and (hints.size or hints.unit):
        raise BadFile(file, "is on a grid, which has its own size. Leave out --size and --unit.")
    if len({r.active_channels for r in readouts}) > 1:
        raise BadFile(
            file, "its readouts differ in their number of coils. Save one scan to a file."
        )
    space = (encoding.encodedSpace if on_grid else encoding.reconSpace).matrixSize
    shape = (space.x, space.y, space.z)[: 3 if encoding.encodedSpace.matrixSize.z > 1 else 2]

    positions, samples = collections.defaultdict(list), collections.defaultdict(list)
    for r in readouts:
        frame = r.idx.repetition, r.idx.phase, r.idx.contrast, r.idx.set
        kept = slice(r.discard_pre, r.number_of_samples - r.discard_post)
        where = _grid_positions(encoding, r) if on_grid else r.traj.T
        if len(where) < len(shape):
            raise BadFile(
                file,
                f"is a {len(shape)}-D {encoding.trajectory.value} scan, but its readouts store "
                f"{len(where)} coordinates. Convert it again with the trajectory attached.",
            )
        positions[frame].append(where[: len(shape), kept])  # A further row holds density weights.
        samples[frame].append(r.data[:, kept])
    points, kspace = _stacked(positions), _stacked(samples)
    formats.check_finite(file, points)
    formats.check_finite(file, kspace)
    if not kspace.any():
        raise BadFile(file, "holds only zeros.")

    scan = readers.in_radians(file, points, "grid" if on_grid else hints.unit, hints.size or shape)
    scan.kspace, scan.on_grid = kspace, on_grid
    if on_grid:
        scan.notes, scan.field_of_view = [], _field_of_view(encoding, scan.shape)
    scan.notes.insert(0, f"Read {len(readouts):,} {encoding.trajectory.value} readouts from {file}")
    return scan


def _grid_positions(encoding: "Encoding", readout: "Acquisition") -> np.ndarray:
    """`(3, samples)`, in cells from the centre of k-space."""
    import ismrmrd

    along = np.arange(readout.number_of_samples) - readout.center_sample
    if readout.is_flag_set(ismrmrd.ACQ_IS_REVERSE):
        along = along[::-1]
    limits, size = encoding.encodingLimits, encoding.encodedSpace.matrixSize
    across = [
        step - (limit.center if limit else n // 2)
        for step, limit, n in (
            (readout.idx.kspace_encode_step_1, limits.kspace_encoding_step_1, size.y),
            (readout.idx.kspace_encode_step_2, limits.kspace_encoding_step_2, size.z),
        )
    ]
    return np.stack(np.broadcast_arrays(along, *across))


def _stacked(frames: dict[tuple[int, ...], list[np.ndarray]]) -> np.ndarray:
    """The readouts of each frame in a row. Zeros, which count as absent, fill the shorter rows."""
    rows = [np.concatenate(frames[frame], axis=1) for frame in sorted(frames)]
    longest = max(row.shape[1] for row in rows)
    return np.stack([np.pad(row, [(0, 0), (0, longest - row.shape[1])]) for row in rows])


def _field_of_view(encoding: "Encoding", shape: tuple[int, ...]) -> tuple[int, ...]:
    """Scanners oversample, above all along the readout, and so encode more than is to be shown."""
    encoded, shown = encoding.encodedSpace.fieldOfView_mm, encoding.reconSpace.fieldOfView_mm
    lengths = [(getattr(shown, axis), getattr(encoded, axis)) for axis in "xyz"]
    return tuple(
        round(n * part / whole) if 0 < part < whole else n
        for n, (part, whole) in zip(shape, lengths, strict=False)
    )
