"""transformers models under train.shard=weights."""

import pytest
import tiny_transformers as tiny
import torch
import transformers
from harness import hvdtrain, train

from hvdtrain.cli.arguments import load_config
from hvdtrain.config.sources import Sources
from hvdtrain.training.building.blueprint import Blueprint

BOTH_SIDES = {"encoder_layers": 2, "decoder_layers": 2}
FAMILIES = {
    "gpt2": ("causal_lm", {"n_layer": 2}, ["model.checkpointing=true"]),
    "llama": ("causal_lm", {"num_hidden_layers": 2, "vocab_size": 15}, ["train.precision=bf16"]),
    "mixtral": ("causal_lm", {"num_hidden_layers": 2}, []),
    "t5": ("seq2seq", {"num_layers": 2}, ["data.train.target=target"]),
    "bart": ("seq2seq", BOTH_SIDES, ["data.train.target=target", "model.checkpointing=true"]),
    "bert": ("classification", {"num_hidden_layers": 2}, ["data.train.target=label"]),
}


def settings_for(folder, family):
    """The weights are saved in bf16, as most are, and so are converted on loading."""
    kind, shape, more = FAMILIES[family]
    saved_as = "masked_lm" if kind == "classification" else kind
    tiny.save(folder / "model", family, saved_as, **shape).bfloat16().save_pretrained(
        folder / "model"
    )
    rows = [" ".join(tiny.WORDS[n % 7 :][: 2 + n % 5]) for n in range(23)]
    lines = [f"{row},{row.split()[-1]} day,{'ab'[len(row) % 2]}\n" for row in rows]
    (folder / "rows.csv").write_text("text,target,label\n" + "".join(lines))
    words = ["model=huggingface", f"model.name={folder}/model", f"model.kind={kind}", "data=text"]
    words += [f"data.{split}.path={folder}/rows.csv" for split in ("train", "val")]
    words += ["optim=adamw", "optim.fused=false", "train.exact=true", "optim.clip_norm=1"]
    return [*words, "batch.size=3", "batch.per_step=4", "train.epochs=1", *more]


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_model_trains_predicts_and_exports_as_a_whole_one(tmp_path, family):
    settings = settings_for(tmp_path, family)
    whole = train(tmp_path / "whole", *settings)
    train(tmp_path / "run", *settings, "train.shard=weights", "train.stop_after=1", ranks=3)
    run = train(tmp_path / "run", *settings, "train.shard=weights", ranks=2)
    assert run.sha == whole.sha and run.summary["val"] == pytest.approx(whole.summary["val"])
    assert "Sharding: weights over 2 ranks; units: " in run.result.output
    assert "no repeated blocks" not in run.result.output
    assert ("built whole" in run.result.output) == (family == "mixtral")

    (prompts := tmp_path / "prompts.txt").write_text("calm day\nice\nrain sun fog wind\n")
    said = [hvdtrain("predict", r.path, prompts, ranks=n) for r, n in ((whole, None), (run, 2))]
    assert said[0].stdout == said[1].stdout != "", said[1].output
    loader, exports = tiny.model_class(FAMILIES[family][0]), []
    for each in (whole, run):
        assert hvdtrain("export", each.path, each.path / "export").status == 0
        exports.append(loader.from_pretrained(each.path / "export").state_dict())
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_pretrained_weights_stay_in_their_file_until_they_are_used(tmp_path):
    config = load_config(Sources(), settings_for(tmp_path, "llama"))
    blueprint = Blueprint.of(config, {}, torch.device("cpu"), lazy=True)
    in_memory = set(blueprint.in_memory)
    matrices = [n for n, p in blueprint.task.named_parameters() if p in in_memory and p.dim() > 1]
    # The tokenizer has two tokens more than the model, so these were resized.
    assert matrices == ["module.model.embed_tokens.weight", "module.lm_head.weight"]
    expected = transformers.AutoModel.from_pretrained(tmp_path / "model", dtype=torch.float32)
    layers = blueprint.whole(torch.device("cpu")).model.model.layers
    torch.testing.assert_close(layers.state_dict(), expected.layers.state_dict(), rtol=0, atol=0)
