"""Trains in two processes that Lightning starts, with a CSV logger and checkpoints."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(3, 1)

    def on_train_start(self):
        print(f"rank {self.global_rank} of {self.trainer.world_size}")

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self.layer(x), y)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


def main():
    L.seed_everything(0)
    data = TensorDataset(torch.randn(16, 3), torch.randn(16, 1))
    model = Regressor(lr=0.1)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        log_every_n_steps=1,
        logger=CSVLogger("logs", name="line"),
        callbacks=[ModelCheckpoint("checkpoints", monitor="loss_epoch", save_last=True)],
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(data, batch_size=4))
    if not trainer.is_global_zero:
        return None
    return trainer.global_step, model.layer.weight.tolist()


if __name__ == "__main__":
    result = main()
    if result is not None:
        print(f"result: {result}")
