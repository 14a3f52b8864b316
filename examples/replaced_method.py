"""A forward that was replaced on the instance stays bound to the original under nn.DataParallel."""

import types

import torch
from torch import nn

import devres


def residual_forward(self, x):
    return x + self[1](self[0](x))


device = "cuda:0" if torch.cuda.device_count() > 1 else devres.testing.simulate(2)[0]
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
model.forward = types.MethodType(residual_forward, model)
model.description = "a residual block"
x = torch.randn(8, 4, device=device)

print(devres.check(model))
try:
    nn.DataParallel(model)(x)
except RuntimeError as error:
    print("nn.DataParallel fails:", str(error).splitlines()[-1])

parallel = devres.DataParallel(model)
torch.testing.assert_close(parallel(x), model(x))
print("devres.DataParallel works, on", parallel.description)
