"""A resource of your own: a deblurring filter that is prepared once for each device and size."""

import torch

import devres


class Deblur(devres.DeviceResource):
    shareable = True  # The plan is only ever read, so threads may share it.

    def __init__(self, blur):
        super().__init__()
        self.register_buffer("blur", blur)

    def build(self, device, n):  # May return anything: a tensor, a handle, a library's plan.
        return 1 / torch.fft.rfft(self.blur, n)  # Here, self.blur is a snapshot on `device`.

    def forward(self, x):
        with self.use(x, x.shape[-1]) as plan:
            return torch.fft.irfft(torch.fft.rfft(x) * plan, x.shape[-1])


device = "cuda:0" if torch.cuda.is_available() else devres.testing.simulate(2)[0]
model = torch.nn.DataParallel(Deblur(torch.tensor([1.0, 0.0])).to(device))
sharp = torch.randn(8, 100, device=device)
for echo in (0.5, 0.5, 0.5, 0.25):
    model.module.blur[1] = echo  # A new value gives new plans; the same value reuses them.
    error = (model(sharp + echo * sharp.roll(1, -1)) - sharp).abs().max()
    print(f"echo {echo}: largest error {error:.1e}")
print(devres.registry)
