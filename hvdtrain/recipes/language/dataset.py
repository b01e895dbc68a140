"""What the data sets of chats, preferences and plain tokens share."""

from typing import Any

from hvdtrain import UsageError
from hvdtrain.data.formats.index import ShardSet
from hvdtrain.recipes.language import batches
from hvdtrain.recipes.language.batches import Example, TokenBatch
from hvdtrain.recipes.language.tokenizing import Encoder


class TokenDataset:
    # A tokenizer may also be a name on the hub, which is no file and must not change.
    path_arguments: tuple[str, ...] = ("path", "tokenizer?")
    shard_set: ShardSet
    _encoder: Encoder

    def __init__(self, max_length: int, pack: bool) -> None:
        if type(max_length) is not int or max_length < 2:
            raise UsageError(
                f"data.train.max_length is {max_length!r}, but must be a number of tokens, at "
                "least 2."
            )
        if not isinstance(pack, bool):
            raise UsageError(f"data.train.pack is {pack!r}, but must be true or false.")
        self.max_length, self.packs_examples = max_length, pack

    def collate(self, examples: list[Example]) -> TokenBatch:
        return batches.collate(examples, self.packs_examples)

    def metadata(self) -> dict[str, Any]:
        encoder = self._encoder
        vocabulary = {"tokenizer": encoder.name, "ids": encoder.ids, "digest": encoder.digest}
        return {"text_data": {**vocabulary, "kind": "causal_lm"}}
