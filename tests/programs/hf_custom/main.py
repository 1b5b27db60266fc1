"""Builds a tokenizer, defines a model of its own, and saves and loads both."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast, set_seed

WORDS = ["[UNK]", "to", "be", "or", "not"]


class BagConfig(PretrainedConfig):
    model_type = "bag"

    def __init__(self, words=5, width=4, **others):
        self.words = words
        self.width = width
        super().__init__(**others)


class Bag(PreTrainedModel):
    config_class = BagConfig

    def __init__(self, config):
        super().__init__(config)
        self.embedding = nn.Embedding(config.words, config.width)
        self.post_init()

    def forward(self, input_ids):
        return self.embedding(input_ids).mean(dim=1)


def main():
    set_seed(0)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("bag")
    Bag(BagConfig()).save_pretrained("bag")

    tokenizer = PreTrainedTokenizerFast.from_pretrained("bag")
    model = Bag.from_pretrained("bag")
    tokens = tokenizer(["to be or else"], return_tensors="pt")
    with torch.no_grad():
        return model(tokens["input_ids"]).tolist()


if __name__ == "__main__":
    print(f"result: {main()}")
