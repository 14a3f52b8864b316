"""Plain objects that hold a model's layers lead every nn.DataParallel replica to the first GPU."""

from dataclasses import dataclass, field

import torch
from torch import nn

import devres


@dataclass(eq=False)
class Node:
    layer: nn.Module
    previous: list = field(default_factory=list)
    next: list = field(default_factory=list)
    output_trace: torch.Tensor | None = None


class Network(nn.Module):
    def __init__(self, names, edges):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
        self.nodes = {name: Node(layer) for name, layer in self.layers.items()}
        for source, target in edges:
            self.nodes[source].next.append(self.nodes[target])
            self.nodes[target].previous.append(self.nodes[source])

    def forward(self, x):
        for node in self.nodes.values():
            inputs = [source.output_trace for source in node.previous] or [x]
            node.output_trace = node.layer(sum(inputs)).tanh()
        return node.output_trace


device = "cuda:0" if torch.cuda.device_count() > 1 else devres.testing.simulate(2)[0]
model = Network("abcd", edges=["ab", "ac", "bd", "cd"]).to(device)
x = torch.randn(8, 4, device=device)

print(devres.check(model))
try:
    nn.DataParallel(model)(x)
except RuntimeError as error:
    print("nn.DataParallel fails:", str(error).splitlines()[-1])

torch.testing.assert_close(devres.DataParallel(model)(x), model(x))
print("devres.DataParallel works: each replica has its own nodes and traces")
