"""Go through a save without writing it."""

from torch import Tensor

from hvdtrain.activity import phase
from hvdtrain.checkpoint import codec
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.shards import Shard
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.garbage_collection import automatic_collection
from hvdtrain.text import some
from hvdtrain.training.state import TrainingState


@automatic_collection(False)
def rehearse_save(state: TrainingState, world: World) -> list[str]:
    """Refuse state that cannot be saved, and return findings. All ranks must call this."""
    with (
        phase("the rehearsal (a trial save before training)", long_running=True),
        world.fail_together(),
    ):
        return _findings(state) if world.rank == 0 else []


def _findings(state: TrainingState) -> list[str]:
    try:
        weights, contents = state.weights(), state.contents()
    except UsageError:
        raise
    except Exception as error:
        # A hook may yet set what it lacks, as in on_checkpoint.
        return [
            "The state_dict() of the task, a hook or the optimizer fails before the first step "
            f"({type(error).__name__}: {error}), and so would a save. Set all that it reads in the "
            "constructor."
        ]
    Snapshot.check(weights, contents)
    users = {name: contents[name] for name in ("hooks", "metadata")}
    users["model"] = {
        n: each for n, each in weights.items() if not isinstance(each, Tensor | Shard)
    }
    if changed := [text for name, part in users.items() for text in codec.flattened(part, name)]:
        return [f"On a resume, {some(changed, 3)}. Save the plain type, and convert it on loading."]
    return []
