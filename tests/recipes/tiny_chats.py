"""A tiny chat model with a byte-level tokenizer, and data for it."""

import json

import tiny_transformers
import tokenizers
import transformers

from hvdtrain.recipes.language.batches import ids_of

SPECIAL = ["<s>", "<pad>", "</s>", "<turn>", "<end>"]
_TURN = "<turn>{{ m.role }}\n{{ m.content }}<end>\n"
_ASK = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
TEMPLATE = "{% for m in messages %}" + _TURN + "{% endfor %}" + _ASK
WORDS = tiny_transformers.WORDS
_MORE_SHAPES = {"num_hidden_layers": 2, "max_position_embeddings": 256}


def save_tokenizer(folder, template=TEMPLATE, starts=False):
    """With `starts`, it puts <s> before every text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS), "user", "assistant", "system"], trainer)
    if starts:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL[3:]})
    tokenizer.save_pretrained(folder)
    return tokenizer


def save(folder, family="llama", **settings):
    """Return the model, in eval mode."""
    shape = {"n_layer": 2, "n_positions": 256} if family == "gpt2" else _MORE_SHAPES
    settings = {
        **shape,
        "vocab_size": len(save_tokenizer(folder)),
        "initializer_range": 0.2,
        **settings,
    }
    return tiny_transformers.save_model(folder, family, "causal_lm", **settings)


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(number):
    """From one turn to three. The answer is the question backwards."""
    messages = []
    for turn in range(1 + number % 3):
        words = WORDS[(number + turn) % 8 :][: 1 + number % 4]
        messages += [says("user", " ".join(words)), says("assistant", " ".join(words[::-1]))]
    return messages


def pair(number):
    *prompt, chosen = chat(number)
    rejected = says("assistant", "fog " * (1 + number % 3))
    return {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def marked(tokenizer, sequence):
    """Return its text, with the trained tokens in brackets."""
    pieces = (tokenizer.decode([token]) for token in ids_of(sequence).tolist())
    text = "".join(f"[{p}]" if flag else p for p, flag in zip(pieces, sequence < 0, strict=True))
    return text.replace("][", "")
