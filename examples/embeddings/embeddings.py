"""Sentence embeddings with in-batch negatives. docs/joint-losses.md walks through this."""

import math

import fsspec
import torch
import transformers
from torch import nn
from torch.nn import functional

import hvdtrain


def read_lines(path):
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig") as file:
        text = file.read().rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


class Pairs:
    """Line n of `queries` belongs with line n of `answers`."""

    path_arguments = ("queries", "answers")

    def __init__(self, queries, answers, tokenizer):
        self.sides = read_lines(queries), read_lines(answers)
        if len(self.sides[0]) != len(self.sides[1]):
            raise hvdtrain.UsageError(f"{queries} and {answers} must have as many lines.")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)

    def __len__(self):
        return len(self.sides[0])

    def __getitem__(self, index):
        return [side[index] for side in self.sides]

    def collate(self, pairs):
        options = {"padding": True, "truncation": True, "max_length": 64, "return_tensors": "pt"}
        return [self.tokenizer(list(side), **options) for side in zip(*pairs, strict=True)]


class Encoder(hvdtrain.Task):
    def __init__(self, name, temperature=0.05):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature)))

    def forward(self, tokens):
        states, mask = self.model(**tokens).last_hidden_state, tokens["attention_mask"]
        return functional.normalize((states * mask[..., None]).sum(1))

    def embed(self, batch):
        return self(batch[0]), self(batch[1])

    def joint_loss(self, embedded):
        queries, answers = embedded
        logits = self.log_scale.exp() * (queries @ answers.T).float()
        right = torch.arange(len(logits), device=logits.device)
        self.log("accuracy", (logits.argmax(1) == right).sum())
        return functional.cross_entropy(logits, right, reduction="sum"), len(right)

    def predict(self, batch):
        return self(batch[0])
