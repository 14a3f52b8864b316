"""The extension in csrc/convolution/."""

import numpy as np

def convolve(
    lanes: tuple[tuple[tuple[object, ...], ...], ...],
    kernel: np.ndarray,
    matrix: np.ndarray,
    images: np.ndarray,
    maps: np.ndarray | None,
    out: np.ndarray,
    add: bool,
    fft_order: bool,
    whole_images: bool,
    threads: int,
    borrow: bool,
) -> None: ...
