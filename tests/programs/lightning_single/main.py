"""Trains in one process with Lightning's default logger and checkpoints, and resumes."""

import lightning as L
import torch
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
    L.seed_everything(0, workers=True)
    data = TensorDataset(torch.randn(16, 3), torch.randn(16, 1))
    loader = DataLoader(data, batch_size=4, shuffle=True, num_workers=1)

    trainer = L.Trainer(max_epochs=1, log_every_n_steps=1)
    trainer.fit(Regressor(lr=0.1), loader)
    checkpoint = trainer.checkpoint_callback.best_model_path

    model = Regressor.load_from_checkpoint(checkpoint)
    trainer = L.Trainer(max_epochs=2, log_every_n_steps=1)
    trainer.fit(model, loader, ckpt_path=checkpoint)
    return trainer.global_step, model.layer.weight.tolist()


if __name__ == "__main__":
    print(f"result: {main()}")
