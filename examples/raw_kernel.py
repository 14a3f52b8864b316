"""Your own CUDA kernel in a torch module, with scratch memory that follows it to every GPU.

A separable blur needs an image-sized temporary between its two passes. `Buffer` lends it, and
`cupy_context` puts the launches on torch's device and stream. Needs a GPU and CuPy:

    python examples/raw_kernel.py
"""

import numpy as np
import torch
from torch import nn

import devres
from devres.cuda import Buffer, cupy_context, to_cupy

SOURCE = r"""
// Averages each pixel with its two neighbours along one axis, wrapping at the ends.
extern "C" __global__ void blur_axis(const float* in, float* out, int count, int length, int step) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const int position = i / step % length;
  const int first = i - position * step;
  const int before = first + (position + length - 1) % length * step;
  const int after = first + (position + 1) % length * step;
  out[i] = (in[before] + in[i] + in[after]) / 3;
}
"""
THREADS = 256


class Blur(nn.Module):
    def __init__(self):
        import cupy

        super().__init__()
        self.kernel = cupy.RawKernel(SOURCE, "blur_axis")  # loads itself on each device
        self.scratch = Buffer()

    def forward(self, images):
        images = images.float().contiguous()
        out = torch.empty_like(images)
        height, width = images.shape[-2:]
        with self.scratch.use(images, images.nbytes) as block, cupy_context(images):
            between = block.tensor[: images.nbytes].view(torch.float32)
            self.launch(images, between, width, step=1)
            self.launch(between, out, height, step=width)
        return out

    def launch(self, source, target, length, step):
        count = source.numel()
        sizes = np.int32(count), np.int32(length), np.int32(step)
        blocks = (count + THREADS - 1) // THREADS
        self.kernel((blocks,), (THREADS,), (to_cupy(source), to_cupy(target), *sizes))


def blur_with_torch(images):
    for axis in -1, -2:
        images = (images.roll(1, axis) + images + images.roll(-1, axis)) / 3
    return images


def main():
    if not torch.cuda.is_available():
        print("This example needs a CUDA GPU.")
        return
    model = nn.DataParallel(Blur().cuda())
    images = torch.rand(8, 48, 64, device="cuda")
    for _ in range(3):
        blurred = model(images)
    torch.testing.assert_close(blurred, blur_with_torch(images))
    print("The kernel matches torch. Three calls took one block per GPU:")
    print(devres.registry)


if __name__ == "__main__":
    main()
