"""Each "Coming from" page's config trains as the tool that it imitates does."""

import copy
import sys
import types

import manual
import pytest
import torch
import transformers
from harness import train
from tiny_transformers import WORDS, save_tokenizer
from torch.nn import functional
from torch.utils.data import DataLoader

import hvdtrain

lightning = pytest.importorskip("lightning")


def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))


def points(path=None):
    inputs = torch.randn(128, 4, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


class Task(hvdtrain.Task):
    def __init__(self):
        super().__init__()
        self.model = net()

    def loss(self, batch):
        total = functional.cross_entropy(self.model(batch[0]), batch[1], reduction="sum")
        return total, len(batch[1])


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = net()

    def training_step(self, batch, index):
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class DataModule(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(points(), batch_size=32)

    val_dataloader = train_dataloader


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Train with a page's config files, on examples in their own order, and return the weights."""

    def weights(pages, *overrides, **classes):
        for page in pages:
            for file in manual.steps(f"docs/{page}.md"):
                if file.name.endswith(".yaml"):
                    file.save(tmp_path)
        monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
        vars(mine).update(classes)
        settings = ["--config-dir", tmp_path / "conf", "experiment=mine", "batch.shuffle=false"]
        return train(tmp_path / "run", *settings, *overrides).weights

    return weights


def assert_same(ours, model, prefix="model."):
    theirs = {prefix + name: value for name, value in model.state_dict().items()}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_a_plain_script(follow):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
    for _ in range(10):
        for inputs, labels in DataLoader(points(), batch_size=64):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    assert_same(follow(["from-pytorch"], Classifier=Task, Points=points), model)


def test_accelerate(follow):
    accelerate = pytest.importorskip("accelerate")
    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=2), net()
    parts = model, torch.optim.AdamW(model.parameters(), lr=0.001), DataLoader(points(), 32)
    model, optimizer, loader = accelerator.prepare(*parts)
    for _ in range(10):
        for inputs, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(functional.cross_entropy(model(inputs), labels))
                optimizer.step()
                optimizer.zero_grad()
    assert_same(follow(["from-pytorch", "from-accelerate"], Classifier=Task, Points=points), model)


def test_lightnings_trainer(follow, tmp_path):
    module = Module()
    lightning.Trainer(max_epochs=10, default_root_dir=tmp_path).fit(module, DataModule())
    assert_same(follow(["from-lightning"], Classifier=Module, DataModule=DataModule), module.model)


def test_the_hugging_face_trainer(follow, tmp_path, cache):
    from hvdtrain.recipes.huggingface import Text

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=17, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder := tmp_path / "tiny")
    save_tokenizer(folder)
    lines = [" ".join(WORDS[n % 5 :][: 2 + n % 6]) for n in range(24)]
    (file := tmp_path / "train.txt").write_text("\n".join(lines))
    paths = f"data.train.path={file}", f"data.val.path={file}"
    ours = follow(["from-trainer"], f"model.name={folder}", *paths)
    examples, start = Text(str(file), str(folder)), copy.deepcopy(model.state_dict())
    arguments = transformers.TrainingArguments(tmp_path, train_sampling_strategy="sequential")
    transformers.Trainer(model, arguments, examples.collate, examples).train()
    assert (model.lm_head.weight - start["lm_head.weight"]).abs().max() > 1e-4
    assert_same(ours, model, prefix="")
