"""A training loop of its own, in the processes that `accelerate launch` starts."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def fit(accelerator):
    set_seed(0)
    data = TensorDataset(torch.randn(16, 3), torch.randn(16, 1))
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(data, batch_size=2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("state")
    return accelerator.gather(loss.detach().reshape(1)).tolist()


def main():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    print(f"rank {accelerator.process_index} of {accelerator.num_processes}")
    losses = fit(accelerator)
    is_main = accelerator.is_main_process
    accelerator.free_memory()
    accelerator.end_training()
    return losses if is_main else None


if __name__ == "__main__":
    result = main()
    if result is not None:
        print(f"result: {result}")
