"""devres beside a torch that has changed, and a torch program beside no devres."""

from devres import _torch
from tests.support import run_python

WITHOUT_EACH_NAME = """
import ast, operator, os, sys, traceback
import numpy, torch, torch._dynamo  # before a name that it needs is hidden

with open(sys.argv[1]) as file:
    calls = [node for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.Call)]
names = [call.args[0].value for call in calls if ast.unparse(call.func) == "find"]
assert len(names) > 8

def works_without(name):
    holder, _, last = name.rpartition(".")
    if holder == "Tensor":  # inherited from a type written in C
        class Missing:
            def __get__(self, tensor, owner):
                if tensor is None:
                    raise AttributeError(last)
                return getattr(torch._C.TensorBase, last).__get__(tensor)
        setattr(torch.Tensor, last, Missing())
        import devres
    else:  # torch itself still needs the name afterwards
        holder = operator.attrgetter(holder)(torch)
        hidden = vars(holder).pop(last, None)
        import devres
        setattr(holder, last, hidden)

    resource = devres.resource(lambda device, a: a @ a, shareable=True)
    resource.source_check, source = "version", torch.eye(2)
    with torch.autocast("cpu"):
        assert resource.get("cpu", source) is resource.get("cpu", source)
        assert resource.get("cpu", source.mul_(3)).dtype == torch.float32
    assert resource.get("cpu", source)[0, 0] == 9

for name in *names, "_C._dynamo.eval_frame._FrameAction":
    if (child := os.fork()) == 0:
        try:
            works_without(name)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, name
"""


def test_each_private_name_that_import_reads_has_a_fallback():
    run_python(WITHOUT_EACH_NAME, _torch.__file__)


DDP_PROGRAM = """
import os, pickle, sys
import torch, torch._dynamo, torch.distributed as dist
from torch import nn

if is_loader := os.fork():
    assert os.wait()[1] == 0
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
if is_loader:
    sys.modules["devres"] = None
    with open(sys.argv[1], "rb") as file:
        assert pickle.load(file)(torch.rand(4, 2)).shape == (4, 2)
    sys.exit()

import devres

saved = pickle.dumps(wrapper := nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2).eval()))
with open(sys.argv[1], "wb") as file:
    file.write(saved)
for model in wrapper, pickle.loads(saved):
    elsewhere = devres.resource(lambda device, mean: mean.tolist(), shareable=True)
    elsewhere.source_check, mean = "version", model.module.running_mean
    assert elsewhere.get("cpu", mean) == [0, 0]
    mean.data.add_(1)  # as the sync does, which leaves the version alone
    model(torch.rand(4, 2))
    assert elsewhere.get("cpu", mean) == [1, 1]
"""


def test_a_ddp_model_without_resources_loads_without_devres_yet_its_sync_is_noticed(tmp_path):
    run_python(DDP_PROGRAM, tmp_path / "model.pickle", env={"GLOO_SOCKET_IFNAME": "lo"})
