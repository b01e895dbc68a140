"""What the datasets of chats, preferences and plain tokens share."""

from typing import Any

from hvdtrain.data.formats.index import ShardSet
from hvdtrain.recipes.language import batches
from hvdtrain.recipes.language.batches import Example, TokenBatch
from hvdtrain.recipes.language.tokenizing import Encoder
from hvdtrain.recipes.settings import check_count, require


class TokenDataset:
    # A tokenizer may also be a name on the hub, which is no file and must not change.
    path_arguments: tuple[str, ...] = ("path", "tokenizer?")
    shard_set: ShardSet
    _encoder: Encoder

    def __init__(self, max_length: int, pack: bool) -> None:
        check_count("data.train.max_length", max_length, least=2)
        require(isinstance(pack, bool), "data.train.pack", pack, "true or false")
        self.max_length, self.packs_examples = max_length, pack

    def collate(self, examples: list[Example]) -> TokenBatch:
        return batches.collate(examples, self.packs_examples)

    def metadata(self) -> dict[str, Any]:
        encoder = self._encoder
        vocabulary = {"tokenizer": encoder.name, "ids": encoder.ids, "digest": encoder.digest}
        return {"text_data": {**vocabulary, "kind": "causal_lm"}}
