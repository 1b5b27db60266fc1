"""Trains with Fabric in two spawned processes, which need no launcher."""

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(fabric):
    print(f"rank {fabric.global_rank} of {fabric.world_size}")
    fabric.seed_everything(0)
    data = TensorDataset(torch.randn(16, 3), torch.randn(16, 1))
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = fabric.setup(model, optimizer)
    for x, y in fabric.setup_dataloaders(DataLoader(data, batch_size=4)):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        fabric.backward(loss)
        optimizer.step()
    fabric.save("model.ckpt", {"model": model, "optimizer": optimizer})
    return fabric.all_gather(loss.detach()).tolist()


def main():
    return Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(train)


if __name__ == "__main__":
    print(f"result: {main()}")
