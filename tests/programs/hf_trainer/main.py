"""Trains a tiny BERT with Hugging Face's Trainer, and loads the saved model again."""

import torch
from transformers import (
    AutoModelForSequenceClassification,
    BertConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)


class Sentences(torch.utils.data.Dataset):
    def __init__(self, count):
        self.tokens = torch.randint(1, 20, (count, 6))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "labels": self.tokens[index, 0] % 2}


def accuracy(prediction):
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": float(right.mean())}


def main():
    torch.set_num_threads(1)  # The last bits of the weights depend on the number of threads.
    set_seed(0)
    config = BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=8,
    )
    arguments = TrainingArguments(
        output_dir="trained",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        logging_steps=2,
        save_strategy="epoch",
        save_total_limit=1,
        use_cpu=True,
    )
    trainer = Trainer(
        model=AutoModelForSequenceClassification.from_config(config),
        args=arguments,
        train_dataset=Sentences(16),
        eval_dataset=Sentences(8),
        compute_metrics=accuracy,
    )
    print(f"rank {arguments.process_index} of {arguments.world_size}")
    loss = trainer.train().training_loss
    metrics = trainer.evaluate()
    trainer.save_model("final")
    trainer.accelerator.wait_for_everyone()
    if not trainer.is_world_process_zero():
        return None
    model = AutoModelForSequenceClassification.from_pretrained("final")
    return loss, metrics["eval_accuracy"], model.classifier.bias.tolist()


if __name__ == "__main__":
    result = main()
    if result is not None:
        print(f"result: {result}")
