"""Prune a wrapped model between steps, and have every device follow at once."""

import torch
from torch import nn

import devres


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.hidden(x).relu())


def prune(network):
    """Drop the weakest hidden unit, and freeze the rest of its layer."""
    hidden, head = network.module.hidden, network.module.head
    keep = hidden.weight.norm(dim=1).argsort()[1:]
    hidden.weight.data, hidden.bias.data = hidden.weight.data[keep], hidden.bias.data[keep]
    hidden.requires_grad_(False)
    smaller = nn.Linear(len(keep), 1, device=keep.device)
    smaller.load_state_dict({"weight": head.weight[:, keep], "bias": head.bias})
    network.head = smaller  # torch's wrapper keeps this layer to itself, and never calls it


device = "cuda:0" if torch.cuda.device_count() > 1 else devres.testing.simulate(2)[0]
x = torch.randn(8, 4, device=device)

stock = nn.DataParallel(Network().to(device))
prune(stock)
try:
    stock(x)
except RuntimeError as error:
    print("nn.DataParallel fails:", str(error).splitlines()[-1])

parallel = devres.DataParallel(Network().to(device))
for _ in range(3):
    prune(parallel)
    y = parallel(x)
    torch.testing.assert_close(y, parallel.module(x))
    y.square().mean().backward()
    torch.optim.SGD(parallel.head.parameters(), lr=0.1).step()
    print("devres.DataParallel works with", parallel.head.in_features, "hidden units")
