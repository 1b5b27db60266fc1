"""Starts two ranks itself, and trains with DistributedDataParallel over gloo."""

import os
import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def fit(rank, losses):
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 3)).square().mean()
        loss.backward()
        optimizer.step()
    losses[rank] = loss.item()
    torch.save(model.module.state_dict(), f"rank-{rank}.pt")


def worker(rank, world_size, losses):
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}")
    fit(rank, losses)
    dist.barrier()
    dist.destroy_process_group()


def main():
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["MASTER_PORT"] = str(free_port())
    losses = torch.zeros(2).share_memory_()
    mp.spawn(worker, args=(2, losses), nprocs=2)
    return losses.tolist()


if __name__ == "__main__":
    print(f"result: {main()}")
