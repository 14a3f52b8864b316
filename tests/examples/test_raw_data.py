"""ISMRMRD files as converters write them: with noise scans, navigators, slices and gaps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

ismrmrd = pytest.importorskip("ismrmrd")
xsd = ismrmrd.xsd

DATA = np.arange(1, 17).reshape(2, 8) * (1 + 2j)
SPOKE = np.outer(np.arange(-4, 4) / 8, [1, 0.5])


def readout(data=DATA, trajectory=None, flag=None, index=None, **fields):
    trajectory = None if trajectory is None else trajectory.astype(np.float32)
    result = ismrmrd.Acquisition.from_array(
        data.astype(np.complex64), trajectory, **{"center_sample": 4, **fields}
    )
    for name, value in (index or {}).items():
        setattr(result.idx, name, value)
    if flag:
        result.set_flag(flag)
    return result


def line(step, data=DATA, index=None, **others):
    return readout(data, index={"kspace_encode_step_1": step, **(index or {})}, **others)


def space(x, y, z):
    return xsd.encodingSpaceType(
        matrixSize=xsd.matrixSizeType(x=x, y=y, z=z),
        fieldOfView_mm=xsd.fieldOfViewMm(x=10 * x, y=10 * y, z=10 * z),
    )


@pytest.fixture
def load(example, tmp_path):
    def write_and_read(readouts, trajectory="cartesian", depth=1, calibration=None, flags=""):
        encoding = xsd.encodingType(
            encodedSpace=space(8, 10, depth),
            reconSpace=space(4 if trajectory == "cartesian" else 8, 10, depth),
            encodingLimits=xsd.encodingLimitsType(
                kspace_encoding_step_1=xsd.limitType(minimum=0, maximum=7, center=3)
            ),
            trajectory=xsd.trajectoryType(trajectory),
        )
        if calibration:
            encoding.parallelImaging = xsd.parallelImagingType(
                accelerationFactor=xsd.accelerationFactorType(
                    kspace_encoding_step_1=2, kspace_encoding_step_2=1
                ),
                calibrationMode=xsd.calibrationModeType(calibration),
            )
        conditions = xsd.experimentalConditionsType(H1resonanceFrequency_Hz=63_500_000)
        with ismrmrd.File(str(tmp_path / "scan.h5"), "w") as file:
            group = file["dataset"]
            group.header = xsd.ismrmrdHeader(experimentalConditions=conditions, encoding=[encoding])
            group.acquisitions = readouts
        demo = example("demo")
        return demo.load(
            demo.parse_options(["--kspace", str(tmp_path / "scan.h5"), *flags.split()])
        )

    return write_and_read


def test_lines_of_a_grid_lie_where_their_counters_say(load):
    scan = load(
        [
            readout(np.ones((3, 20)), flag=ismrmrd.ACQ_IS_NOISE_MEASUREMENT),
            line(3, flag=ismrmrd.ACQ_IS_NAVIGATION_DATA),
            line(3, encoding_space_ref=1),
            line(0, index={"kspace_encode_step_2": 3}, discard_pre=1, discard_post=5),
            line(4, DATA[:, :3], center_sample=0, flag=ismrmrd.ACQ_IS_REVERSE),
        ],
        depth=4,
    )
    cells = np.array([[-3, -2, 2, 1, 0], [-3, -3, 1, 1, 1], [1, 1, -2, -2, -2]])
    assert_allclose(scan.points[0], 2 * np.pi * cells / [[8], [10], [4]])
    assert_allclose(scan.kspace[0], DATA[:, [1, 2, 0, 1, 2]])
    assert (scan.shape, scan.field_of_view, scan.on_grid) == ((8, 10, 4), (4, 10, 4), True)


@pytest.mark.parametrize("counter", ["repetition", "phase", "contrast", "set"])
def test_frames_may_have_their_own_spokes_and_more_or_fewer(load, counter):
    with_weights = np.column_stack([-SPOKE, np.full(8, 7)])
    spokes = [
        readout(2 * DATA, with_weights, index={counter: 1}),
        readout(DATA, SPOKE),
        readout(3 * DATA, SPOKE, index={"average": 1}),
    ]
    scan = load(spokes, "radial")
    assert_allclose(scan.kspace, [np.hstack([DATA, 3 * DATA]), np.hstack([2 * DATA, 0 * DATA])])
    assert_allclose(scan.points[:, :, :8], [2 * np.pi * SPOKE.T, -2 * np.pi * SPOKE.T])
    assert (scan.shape, scan.on_grid) == ((8, 10), False)


def test_a_separate_calibration_scan_serves_the_maps_alone(load):
    lines = [line(2), line(3, 5 * DATA, flag=ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)]
    scan = load(lines, calibration="separate")
    assert_allclose([scan.kspace, scan.reference.kspace], [[DATA], [5 * DATA]])
    scan = load(lines, calibration="embedded")
    assert scan.reference is None and scan.kspace.shape == (1, 2, 16)


def test_one_of_several_slices_must_be_picked(load):
    lines = [line(3), line(3, 2 * DATA, index={"slice": 1})]
    with pytest.raises(ValueError, match=r"slices 0 to 1.*--slice"):
        load(lines)
    assert_allclose(load(lines, flags="--slice 1").kspace, [2 * DATA])


@pytest.mark.parametrize(
    ("readouts", "options", "cause"),
    [
        ([readout(flag=ismrmrd.ACQ_IS_NOISE_MEASUREMENT)], {}, "only noise"),
        ([readout()], {"trajectory": "spiral"}, "with the trajectory attached"),
        ([line(0), line(1, DATA[:1])], {}, "number of coils"),
        ([line(0, DATA * np.nan)], {}, "must be finite"),
        ([line(0, 0 * DATA)], {}, "only zeros"),
        ([line(0)], {"flags": "--size 16"}, "has its own size"),
        ([line(0)], {"flags": "--axes coils,samples"}, "states its own axes"),
    ],
)
def test_what_cannot_be_reconstructed_is_explained(load, readouts, options, cause):
    with pytest.raises(ValueError, match=cause):
        load(readouts, **options)
