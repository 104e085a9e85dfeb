"""Train a small model on several ranks, in eager and compiled, and compare the losses.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [ddp] [fsdp] [tp]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fuser

WIDTH, STEPS = 32, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def parallel_model(strategy, mesh, compiled):
    """`compiled` compiles a module or a function, or returns it unchanged for the eager run."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block()).to(mesh.device_type)
    if strategy == "fsdp":  # FSDP's hooks gather each block's weights, outside the compiled code.
        for block in model:
            block.forward = compiled(block.forward)
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if strategy == "ddp":
        return compiled(nn.parallel.DistributedDataParallel(model))
    for block in model:  # The collectives are in the graph, so the executor overlaps them with compute.
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return compiled(model)


def train(strategy, mesh, compiled):
    model = parallel_model(strategy, mesh, compiled)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    torch.manual_seed(1 if strategy == "tp" else 1 + dist.get_rank())
    x, losses = torch.randn(16, WIDTH, device=mesh.device_type), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))
    for strategy in sys.argv[1:] or ("ddp", "fsdp", "tp"):
        groups = fuser.stats().groups
        eager = train(strategy, mesh, lambda model: model)
        fused = train(strategy, mesh, lambda model: fuser.compile(model, dynamic=False))
        torch.testing.assert_close(fused, eager, rtol=1e-4, atol=1e-6)
        if dist.get_rank() == 0:
            groups = fuser.stats().groups - groups
            print(f"{strategy}: loss {fused[0]:.5f} -> {fused[-1]:.5f}, eager's {eager[-1]:.5f}, {groups} fused groups")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
