"""The readers give one result for the ordinary forms of a file, or name what is wrong with it."""

import gzip
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

RANDOM = np.random.default_rng(0)
POINTS = np.pi * np.linspace(-1, 1, 60)[RANDOM.permutation(60)].reshape(2, 5, 6)
POINTS[:, 0, 0] = np.pi
SAMPLES = RANDOM.normal(size=(3, 5, 6)) + 1j * RANDOM.normal(size=(3, 5, 6))
GRID = np.zeros((3, 9, 12), complex)
GRID[:, 4, 6], GRID[:, 0, 9] = [5, 6j, 7], [1j, 0, 1]


@pytest.fixture
def readers(example):
    return example("readers")


@pytest.fixture
def saved(tmp_path):
    def save(array):
        np.save(tmp_path / "input.npy", array)
        return tmp_path / "input.npy"

    return save


def as_record(z):
    return np.rec.fromarrays([z.real, z.imag], names=["real", "imag"])


POINT_FORMS = {
    "(2, spokes, samples)": POINTS,
    "(spokes, samples, 2)": np.moveaxis(POINTS, 0, -1),
    "(2, M)": POINTS.reshape(2, -1),
    "(M, 2)": POINTS.reshape(2, -1).T.copy(),
    "(1, 2, M)": POINTS.reshape(1, 2, -1),
    "complex": POINTS[0] + 1j * POINTS[1],
    "single precision": POINTS.astype(np.float32),
    "big-endian": POINTS.astype(">f8"),
    "Fortran order": np.asfortranarray(POINTS),
    "cycles": POINTS / (2 * np.pi),
    "grid units": POINTS * 16 / np.pi,
}


@pytest.mark.parametrize("form", POINT_FORMS)
def test_points_in_any_ordinary_form(readers, saved, form):
    points, shape, _ = readers.read_points(saved(POINT_FORMS[form]))
    assert_allclose(points.reshape(2, -1), POINTS.reshape(2, -1), rtol=1e-6)
    assert shape == ((32, 32) if form == "grid units" else (256, 256))


def test_a_stated_unit_and_size_settle_any_doubt(readers, saved):
    with pytest.raises(readers.BadFile, match="does not show their unit"):
        readers.read_points(saved(POINTS / 2))
    assert_allclose(readers.read_points(saved(POINTS / 2), "radians")[0], POINTS / 2)
    points, shape, _ = readers.read_points(saved(POINTS), "grid", (8, 16))
    assert_allclose(points, [POINTS[0] * np.pi / 4, POINTS[1] * np.pi / 8])
    assert shape == (8, 16)


@pytest.mark.parametrize(
    ("points", "unit", "cause"),
    [
        (POINTS, "cycles", "k-space ends at ±0.5"),
        (POINTS + np.pi, "radians", "centre the points"),
        (POINTS * 1e6, None, "imply an image of"),
        (np.ones((30, 3)), None, "two-dimensional"),
        (np.ones((2, 30, 2)), None, "exactly one axis of size 2"),
    ],
)
def test_bad_points_are_explained(readers, saved, points, unit, cause):
    with pytest.raises(readers.BadFile, match=cause):
        readers.read_points(saved(points), unit)


COMPLEX_FORMS = {
    "as it is": lambda z: z,
    "single precision": lambda z: z.astype(np.complex64),
    "big-endian": lambda z: z.astype(">c16"),
    "Fortran order": np.asfortranarray,
    "coils last": lambda z: np.moveaxis(z, 0, -1),
    "a spare axis": lambda z: z[None, :, None],
    "real pairs": lambda z: np.stack([z.real, z.imag], -1),
    "records": as_record,
}


@pytest.mark.parametrize("form", COMPLEX_FORMS)
def test_kspace_in_any_ordinary_form(readers, saved, form):
    for samples in (SAMPLES, SAMPLES.reshape(3, 30)):
        kspace = readers.read_samples(saved(COMPLEX_FORMS[form](samples)), (5, 6))
        assert_allclose(kspace, SAMPLES.reshape(1, 3, 30), rtol=1e-6)

    kspace, points, shape = readers.read_grid(saved(COMPLEX_FORMS[form](GRID)))
    assert_allclose(kspace, [[[1j, 5], [0, 6j], [1, 7]]])
    assert_allclose(points, [[-8 * np.pi / 9, 0], [np.pi / 2, 0]])
    assert shape == (9, 12)


def test_spokes_in_the_kspace_fit_a_flat_list_of_points(readers, saved):
    assert_allclose(readers.read_samples(saved(SAMPLES), (30,)), SAMPLES.reshape(1, 3, 30))


def test_one_coil_and_several_frames(readers, saved):
    assert readers.read_samples(saved(SAMPLES[0]), (5, 6)).shape == (1, 1, 30)
    assert readers.read_samples(saved([SAMPLES] * 4), (5, 6)).shape == (4, 3, 30)
    assert readers.read_grid(saved(GRID[0]))[0].shape == (1, 1, 2)
    assert readers.read_grid(saved([GRID] * 4))[0].shape == (4, 3, 2)


def test_a_doubtful_coil_axis_must_be_stated(readers, saved):
    path = saved(np.concatenate([GRID] * 3))
    with pytest.raises(readers.BadFile, match="--coil-axis"):
        readers.read_grid(path)
    assert readers.read_grid(path, "first")[0].shape == (1, 9, 2)


def test_samples_that_do_not_fit_the_points_are_refused(readers, saved):
    for layout in [(6, 5), (31,)]:
        with pytest.raises(readers.BadFile, match="does not fit points"):
            readers.read_samples(saved(SAMPLES), layout)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.fft.ifftshift(GRID, (1, 2)), "fftshift"),
        (np.abs(GRID), "k-space is complex"),
        (0 * GRID, "only zeros"),
        (GRID[:0], "empty array"),
        (GRID[0, 0], "need --points"),
        (np.where(GRID == 5, np.nan, GRID), r"the value at \(0, 4, 6\)"),
        (np.array(["a"]), "array of numbers"),
    ],
)
def test_bad_kspace_is_explained(readers, saved, array, cause):
    with pytest.raises(readers.BadFile, match=f"input.npy: .*{cause}"):
        readers.read_grid(saved(array))


def test_an_archive_must_hold_one_array(readers, tmp_path):
    np.savez_compressed(tmp_path / "one.npz", kspace=GRID)
    assert_allclose(readers.read_array(tmp_path / "one.npz"), GRID)
    np.savez(tmp_path / "two.npz", kspace=GRID, points=POINTS)
    with pytest.raises(readers.BadFile, match=r"\['kspace', 'points'\]"):
        readers.read_array(tmp_path / "two.npz")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-8], "cut short"),
        (lambda content: content[:20], "cut short"),
        (lambda content: content.replace(b"'shape': (", b"'shape':(("), "damaged"),
        (lambda content: b"", "is empty"),
        (lambda content: b"0.1,0.2\n", "not a NumPy file"),
        (lambda content: b"MATLAB 5.0 MAT-file", "a MATLAB file"),
        (lambda content: b"PK" + content, "damaged"),
        (gzip.compress, "gzip"),
    ],
)
def test_other_files_are_named_for_what_they_are(readers, saved, spoil, cause):
    path = saved(GRID)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(readers.BadFile, match=cause):
        readers.read_array(path)


def test_nothing_is_unpickled(readers, saved, tmp_path):
    marker = tmp_path / "unpickled"

    class LeavesMarker:
        def __reduce__(self):
            return marker.touch, ()

    objects = np.array([LeavesMarker()])
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(objects))
    np.savez(tmp_path / "objects.npz", objects)
    for path in (saved(objects), tmp_path / "plain.pkl", tmp_path / "objects.npz"):
        with pytest.raises(readers.BadFile, match=r"a pickle|never unpickled"):
            readers.read_array(path)
    assert not marker.exists()
