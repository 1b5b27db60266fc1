"""Train a small regression model, with a checkpoint after each epoch.

The settings are in config.json. A run resumes from the latest file in checkpoints/, and writes
the final weights to model.pt. All three are beside this script.

With the setting `hang_at_epoch`, a run that did not resume hangs there until it is killed.
"""

import json
import signal
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

HERE = Path(__file__).parent
CHECKPOINTS = HERE / "checkpoints"


def make_batches(batch_size):
    inputs = torch.randn(64, 4)
    targets = inputs.sin().sum(dim=1, keepdim=True)
    return DataLoader(TensorDataset(inputs, targets), batch_size=batch_size, shuffle=True)


def make_model():
    return torch.nn.Sequential(
        torch.nn.Linear(4, 16),
        torch.nn.Tanh(),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(16, 1),
    )


def save_checkpoint(model, optimizer, epochs_done):
    state = {
        "epochs_done": epochs_done,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "random": torch.get_rng_state(),
    }
    CHECKPOINTS.mkdir(exist_ok=True)
    torch.save(state, CHECKPOINTS / f"epoch-{epochs_done:03}.pt")


def load_checkpoint(model, optimizer):
    """Restore the latest checkpoint, if there is one, and return how many epochs are done."""
    saved = sorted(CHECKPOINTS.glob("epoch-*.pt"))
    if not saved:
        return 0
    state = torch.load(saved[-1])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"])
    return state["epochs_done"]


def train_one_epoch(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()


def main():
    config = json.loads((HERE / "config.json").read_text())
    torch.set_num_threads(1)
    torch.manual_seed(config["seed"])
    batches = make_batches(config["batch_size"])
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["learning_rate"], momentum=0.9)

    first_epoch = load_checkpoint(model, optimizer)
    print(f"starting at epoch {first_epoch}", flush=True)
    for epoch in range(first_epoch, config["epochs"]):
        if first_epoch == 0 and epoch == config.get("hang_at_epoch"):
            print(f"hanging at epoch {epoch}", flush=True)
            signal.pause()
        train_one_epoch(model, optimizer, batches)
        save_checkpoint(model, optimizer, epoch + 1)
    torch.save(model.state_dict(), HERE / "model.pt")


if __name__ == "__main__":
    main()
