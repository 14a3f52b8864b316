"""Arrays in the files that labs have: NumPy's, MATLAB's, BART's and HDF5. Nothing is unpickled.

Each library is imported when its format is met, so NumPy's and BART's files need none.
"""

import contextlib
import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

BART_SUFFIXES = (".cfl", ".hdr")
BART_AXES = 16
BART_TIME_AXIS = 10

_SIGNATURES = {b"\x93NUMPY": "numpy", b"PK": "numpy", b"MATLAB": "matlab", b"\x89HDF": "hdf5"}
_OTHER_FORMATS = {
    b"\x80": "a pickle, which could run code when loaded",
    b"\x1f\x8b": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}


class BadFile(ValueError):
    """The message names the file, the cause and the repair."""

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(f"{file}: {cause}")


class File(NamedTuple):
    """`FILE`, or `FILE:NAME` for one of several arrays in it."""

    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str | Path) -> "File":
        text = str(text)
        if os.path.isfile(f"{text}.cfl") and not os.path.isfile(text):  # as BART names its files
            return cls(Path(f"{text}.cfl"))
        path, _, name = text.rpartition(":")
        if path and name and not os.path.isfile(text):
            return cls(Path(path), name)
        return cls(Path(text))

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)


def identity(path: Path) -> Path:
    """The same for all names of a file, and for both of BART's pair."""
    return (path.with_suffix(".cfl") if path.suffix in BART_SUFFIXES else path).resolve()


@contextlib.contextmanager
def reading(file: File) -> Iterator[None]:
    """Turns whatever a library raises about the file into a `BadFile`."""
    try:
        yield
    except BadFile:
        raise
    except ImportError as error:
        raise BadFile(file, f"needs {error.name}: `pip install {error.name}`.") from None
    except Exception as error:  # The libraries pass on those of zipfile, zlib and Python's parser.
        if isinstance(error, OSError) and error.filename:
            raise BadFile(error.filename, f"cannot be read ({error.strerror}).") from None
        if "Object arrays" in str(error):
            cause = "holds Python objects, which are never unpickled. Save an array of numbers."
        else:
            cause = f"is damaged, cut short or too large ({error})."
        raise BadFile(file, cause) from None


def format_of(file: File) -> str:
    """One of "numpy", "matlab", "hdf5" and "bart"."""
    if file.path.suffix in BART_SUFFIXES:
        return "bart"
    with reading(file), file.path.open("rb") as stream:
        start = stream.read(32)
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            return name
    if start and file.path.suffix == ".mat":  # Version 4 has no signature.
        return "matlab"
    known = (kind for signature, kind in _OTHER_FORMATS.items() if start.startswith(signature))
    kind = next(known, "in none of the formats that the demo reads" if start else "empty")
    raise BadFile(file, f"is {kind}. Give a .npy, .npz, .mat, .cfl or .h5 file.")


def read_array(file: File) -> np.ndarray:
    """Finite floating-point numbers, in the shape that the program which saved them showed."""
    readers = {"numpy": _read_numpy, "matlab": _read_matlab, "hdf5": _read_hdf5, "bart": _read_bart}
    with reading(file):
        array = np.asarray(readers[format_of(file)](file))
    if array.dtype.names and set(array.dtype.names) == {"real", "imag"}:
        array = array["real"] + 1j * array["imag"]
    if array.dtype.kind not in "iufc":
        raise BadFile(file, f"holds values of type {array.dtype}. Save an array of numbers.")
    if array.size == 0:
        raise BadFile(file, f"holds an empty array of shape {array.shape}.")
    check_finite(file, array)
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)


def check_finite(file: object, array: np.ndarray) -> None:
    if not (finite := np.isfinite(array)).all():
        first = tuple(np.argwhere(~finite)[0].tolist())
        raise BadFile(file, f"the value at {first} is {array[first]}. All must be finite.")


def choose(file: File, names: Collection[str]) -> str:
    """The name that the user gave, or the only one."""
    if not names:
        raise BadFile(file, "holds no array.")
    if file.name is None and len(names) == 1:
        return next(iter(names))
    for name in names:
        if file.name and file.name.strip("/").replace("/", ".") == name.replace("/", "."):
            return name
    raise BadFile(file, f"holds {sorted(names)}. Name one of those, as in {file.path}:{min(names)}")


def _refuse_name(file: File) -> None:
    if file.name:
        raise BadFile(file, f"holds one array, without a name. Leave out ':{file.name}'.")


def _read_numpy(file: File) -> np.ndarray:
    with file.path.open("rb") as stream:
        content = np.load(stream, allow_pickle=False)
        if isinstance(content, np.lib.npyio.NpzFile):
            return content[choose(file, content.files)]
    _refuse_name(file)
    return content


def _read_matlab(file: File) -> np.ndarray:
    import scipy.io

    if scipy.io.matlab.matfile_version(file.path)[0] == 2:
        return _read_hdf5(file).T  # Version 7.3 is HDF5, with the axes in reverse.
    variables = scipy.io.loadmat(file.path, spmatrix=False)
    arrays = dict(_fields({k: v for k, v in variables.items() if not k.startswith("__")}))
    return arrays[choose(file, arrays)]


def _fields(struct: dict[str, np.ndarray], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Each array, with those inside structs named as MATLAB names them: `scan.kspace`."""
    for name, value in struct.items():
        if value.dtype.names and value.size == 1:
            inner = dict(zip(value.dtype.names, value.item(), strict=True))
            yield from _fields(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _read_hdf5(file: File) -> np.ndarray:
    import h5py

    with h5py.File(file.path, "r") as content:
        names: list[str] = []
        content.visit(names.append)
        # MATLAB keeps the parts of its cell arrays and objects under "#refs#" and "#subsystem#".
        names = [n for n in names if isinstance(content[n], h5py.Dataset) and n[0] != "#"]
        dataset = content[choose(file, names)]
        if dataset.attrs.get("MATLAB_class") == b"char":  # It would pass for 16-bit integers.
            raise BadFile(file, "holds text. Name an array of numbers.")
        return np.asarray(dataset[()])


def _read_bart(file: File) -> np.ndarray:
    _refuse_name(file)
    header, data = file.path.with_suffix(".hdr"), file.path.with_suffix(".cfl")
    lines = [line.strip() for line in header.read_text("utf-8-sig", "replace").splitlines()]
    lines = [line for line in lines if line]
    sizes = lines[lines.index("# Dimensions") + 1].split() if "# Dimensions" in lines[:-1] else []
    if not sizes or not all(size.isdecimal() for size in sizes):
        raise BadFile(header, "lacks the line '# Dimensions', with the sizes on the next one.")
    shape = tuple(map(int, sizes))
    if (found := data.stat().st_size) != (needed := 8 * math.prod(shape)):
        raise BadFile(
            data,
            f"has {found:,} bytes, but the sizes in {header.name} need {needed:,}. "
            "It is cut short, or the two files do not belong together.",
        )
    return np.fromfile(data, "<c8").reshape(shape, order="F")


def write_bart(path: Path, array: np.ndarray) -> None:
    sizes = array.shape + (1,) * (BART_AXES - array.ndim)
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, sizes))}\n")
    array.astype("<c8").T.tofile(path.with_suffix(".cfl"))
