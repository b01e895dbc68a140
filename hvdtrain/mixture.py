"""Several datasets, trained on in a fixed ratio."""

import math
from collections.abc import Mapping
from typing import Any

from hvdtrain.errors import UsageError


class Mixture:
    """Each of `sources` has a `weight`, and a `_target_` with its arguments or a built `dataset`.

    A block of about `block` examples stands in for an epoch. `default` is the `_target_` of the
    sources that name none, and `shared` arguments go to every source that takes them.
    """

    # The engine opens the sources one by one, so that each gets the metadata of those before it.
    _recursive_ = False

    def __init__(
        self,
        sources: Mapping[str, Mapping[str, Any] | None],
        block: int | None = None,
        default: str | None = None,
        **shared: Any,
    ) -> None:
        given = sources if isinstance(sources, Mapping) else {}
        nodes = {str(name): node for name, node in given.items() if node is not None}
        if not nodes or not all(isinstance(node, Mapping) for node in nodes.values()):
            raise UsageError(
                "data.train.sources must name each source, as in "
                "{news: {weight: 3, _target_: mine.News}, books: {weight: 1, ...}}."
            )
        for name, node in nodes.items():
            weight = node.get("weight")
            if type(weight) not in (int, float) or not 0 < weight < math.inf:  # type: ignore[operator]
                raise UsageError(
                    f"data.train.sources.{name}.weight is {weight!r}, but must be a number above "
                    f"0. To leave the source out, set data.train.sources.{name}=null."
                )
        if block is not None and not (
            type(block) in (int, float) and len(nodes) <= block < math.inf
        ):
            raise UsageError(
                f"data.train.block is {block!r}, but must be a number of examples, at least one "
                "for each source."
            )
        self.weights = {name: float(node["weight"]) for name, node in nodes.items()}
        self.sources = {
            name: {key: value for key, value in node.items() if key != "weight"}
            for name, node in nodes.items()
        }
        self.block, self.default, self.shared = block and int(block), default, shared
