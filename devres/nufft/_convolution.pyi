"""The extension in csrc/convolution/."""

import numpy as np

from devres.nufft.convolution import Axis

def convolve(
    lanes: tuple[tuple[Axis, ...], ...],
    kernel: np.ndarray,
    images: np.ndarray,
    maps: np.ndarray | None,
    out: np.ndarray,
    add: bool,
    fft_order: bool,
    whole_images: bool,
    threads: int,
    borrow: bool,
) -> None: ...
