"""Every format gives the array that was saved, or a message that names what is wrong."""

import gzip
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

GRID = (np.arange(24) + 1j * np.arange(24) ** 2).reshape(2, 3, 4)


@pytest.fixture
def formats(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return example("formats")


@pytest.fixture
def read(formats):
    return lambda name: formats.read_array(formats.File.parse(name))


def save_npz(arrays):
    np.savez_compressed("scan.npz", **arrays)
    return "scan.npz"


def save_mat(arrays):
    pytest.importorskip("scipy.io").savemat("scan.mat", arrays, do_compression=True)
    return "scan.mat"


def save_mat_73(arrays):
    pytest.importorskip("hdf5storage").savemat("scan.mat", arrays, store_python_metadata=False)
    return "scan.mat"


def save_h5(arrays):
    with pytest.importorskip("h5py").File("scan.h5", "w") as file:
        file.update(arrays)
    return "scan.h5"


@pytest.mark.parametrize("save", [save_npz, save_mat, save_mat_73, save_h5])
def test_one_array_needs_no_name_and_several_do(formats, read, tmp_path, save):
    path = save({"kspace": GRID})
    assert_array_equal(read(path), GRID, strict=True)
    save({"kspace": GRID, "points": GRID.real.astype(np.int16)})
    assert_array_equal(read(f"{path}:kspace"), GRID)
    assert_array_equal(read(f"{path}:points"), GRID.real)
    for name in path, f"{path}:absent":
        with pytest.raises(formats.BadFile, match=rf"\['kspace', 'points'\].*{path}:kspace"):
            read(name)
    (tmp_path / path).write_bytes((tmp_path / path).read_bytes()[:-40])
    with pytest.raises(formats.BadFile, match="cut short"):
        read(f"{path}:points")


@pytest.mark.parametrize("save", [save_mat, save_mat_73])
def test_matlabs_structs_open_and_its_cells_and_text_are_refused(formats, read, save):
    cell = np.array([1.0, "a"], object)
    path = save({"scan": {"raw": {"kspace": GRID}, "tr": 2.0}, "note": "knee", "cell": cell})
    assert_array_equal(read(f"{path}:scan.raw.kspace"), GRID)
    for name in "cell", "note":
        with pytest.raises(formats.BadFile, match="array of numbers"):
            read(f"{path}:{name}")


def test_a_colon_may_be_part_of_a_files_name(read):
    np.save("10:30.npy", GRID)
    np.savez("10:45.npz", a=GRID, b=2 * GRID)
    assert_array_equal(read("10:30.npy"), GRID)
    assert_array_equal(read("10:45.npz:b"), 2 * GRID)


@pytest.mark.parametrize(
    "header",
    [
        "# Dimensions\n2 3 4 \n# Creator\nBART v0.8.00\n",
        "# Dimensions\r\n2 3 4\r\n",
        "\ufeff# Command\nscale 2 é b\n# Dimensions\n\n2\t3  4",
    ],
)
def test_barts_pair_is_found_by_either_name_or_by_its_stem(read, tmp_path, header):
    (tmp_path / "k.v2.hdr").write_bytes(header.encode())
    (tmp_path / "k.v2.cfl").write_bytes(GRID.astype("<c8").tobytes(order="F"))
    for name in "k.v2", "k.v2.cfl", "k.v2.hdr":
        assert_array_equal(read(name), GRID)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (None, "k.hdr: cannot be read"),
        ("# Dimensions\n2 3 5\n", "192 bytes.*need 240"),
        ("# Dimensions\n99999 99999 99999\n", "192 bytes"),
        ("# Dimensions\n", "lacks the line"),
        ("2 3 4\n", "lacks the line"),
    ],
)
def test_a_bad_header_of_barts_is_explained(formats, read, tmp_path, header, cause):
    GRID.astype("<c8").tofile("k.cfl")
    if header:
        (tmp_path / "k.hdr").write_text(header)
    with pytest.raises(formats.BadFile, match=cause):
        read("k.cfl")


def test_a_missing_library_is_named(formats, read, monkeypatch):
    path = save_h5({"kspace": GRID})
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(formats.BadFile, match="pip install h5py"):
        read(path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-8], "cut short"),
        (lambda content: content[:20], "cut short"),
        (lambda content: content.replace(b"'shape': (", b"'shape':(("), "damaged"),
        (lambda content: b"", "is empty"),
        (lambda content: b"0.1,0.2\n", "none of the formats"),
        (lambda content: b"MATLAB 5.0 MAT-file", "damaged"),
        (lambda content: b"PK" + content, "damaged"),
        (gzip.compress, "gzip"),
    ],
)
def test_other_files_are_named_for_what_they_are(formats, read, saved, spoil, cause):
    path = saved(GRID)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(formats.BadFile, match=cause):
        read(path)


def test_nothing_is_unpickled(formats, read, saved, tmp_path):
    marker = tmp_path / "unpickled"

    class LeavesMarker:
        def __reduce__(self):
            return marker.touch, ()

    objects = np.array([LeavesMarker()])
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(objects))
    np.savez(tmp_path / "objects.npz", objects)
    for path in (saved(objects), tmp_path / "plain.pkl", tmp_path / "objects.npz"):
        with pytest.raises(formats.BadFile, match=r"a pickle|never unpickled"):
            read(path)
    assert not marker.exists()
