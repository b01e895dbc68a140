"""Tiny transformers models and tokenizers, made from configs."""

import tokenizers
import torch
import transformers

from hvdtrain.recipes.huggingface.library import model_class

WORDS = [
    "calm",
    "breezy",
    "storm",
    "day",
    "ice",
    "rain",
    "sun",
    "fog",
    "wind",
    "snow",
    "dry",
    "wet",
]
# Ids as in RoBERTa and BART, with a pad token that a tokenizer need not know as one.
VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *WORDS]
BOS, PAD, EOS = range(3)
POSITIONS = 16

_BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
_SHAPES = {
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": POSITIONS},
    "llama": {**_BERT, "max_position_embeddings": POSITIONS},
    "bert": {**_BERT, "max_position_embeddings": POSITIONS},
    "roberta": {**_BERT, "max_position_embeddings": POSITIONS + 2},
    "convbert": {**_BERT, "embedding_size": 8, "max_position_embeddings": POSITIONS},
    "vit": {**_BERT, "image_size": 16, "patch_size": 8},
    "mixtral": {**_BERT, "num_key_value_heads": 2, "num_local_experts": 4},
    "funnel": {"d_model": 8, "n_head": 2, "d_head": 4, "d_inner": 8, "block_sizes": [1, 1]},
    "xlnet": {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8},
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "bart": {
        "d_model": 8,
        "max_position_embeddings": POSITIONS,
        "init_std": 0.5,
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")},
    },
}


def save_tokenizer(folder, side="right", pad="<pad>", ends=False, words=VOCABULARY, **options):
    """`ends` says whether it puts </s> after every text."""
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if ends:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", EOS)]
        )
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        padding_side=side,
        model_input_names=["input_ids", "attention_mask"],
        **{**special, **options},
    )
    if pad:
        tokenizer.add_special_tokens({"pad_token": pad})
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, family, kind, **settings):
    """Large weights, so that a wrong position or a pad token that is seen changes the result."""
    ids = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
    ids |= {"decoder_start_token_id": BOS} if family in ("t5", "bart") else {}
    settings = {"vocab_size": len(VOCABULARY), "initializer_range": 0.5, **ids, **settings}
    config = transformers.AutoConfig.for_model(family, **_SHAPES[family] | settings)
    torch.manual_seed(0)
    loader = model_class(kind)
    model = getattr(loader, "from_config", loader)(config)
    model.save_pretrained(folder)
    return model.eval()


def save(folder, family, kind, **settings):
    model = save_model(folder, family, kind, **settings)
    save_tokenizer(folder)
    return model


def named(*classes):
    return {"id2label": dict(enumerate(classes)), "label2id": {c: n for n, c in enumerate(classes)}}


def whole(data):
    """Return all of a dataset as one batch."""
    return data.collate([data[index] for index in range(len(data))])
