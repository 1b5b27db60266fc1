"""Trains a small network on data from worker processes, and logs to TensorBoard."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter


@dataclass
class Config:
    epochs: int = 2
    lr: float = 0.05


class NoisyLine(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(1).item()
        x = torch.tensor([index / 16, noise / 10])
        return x, 2 * x[:1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, x):
        return self.layers(x)


def main():
    config = Config()
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=config.lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1)
    loader = DataLoader(NoisyLine(), batch_size=4, shuffle=True, num_workers=2)
    Path("checkpoints").mkdir(exist_ok=True)

    with SummaryWriter("runs/line") as writer:
        for epoch in range(config.epochs):
            for x, y in loader:
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
            scheduler.step()
            writer.add_scalar("loss", loss.item(), epoch)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "config": config}, f"checkpoints/epoch-{epoch}.pt")

    torch.save(model, "model.pt")
    restored = torch.load("model.pt", weights_only=False).eval()
    spawned = DataLoader(NoisyLine(), batch_size=16, num_workers=1, multiprocessing_context="spawn")
    with torch.no_grad():
        total = sum(restored(x).sum() for x, _ in spawned)
    return config, loss.item(), total


if __name__ == "__main__":
    print(f"result: {main()}")
