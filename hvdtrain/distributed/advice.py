"""What to do about errors whose own text does not say."""

import sys
import traceback

from hvdtrain.activity import PLANNING, activity
from hvdtrain.errors import LESS_MEMORY, MAY_PASS, NO_COLLECTIVES, is_out_of_memory, is_transient
from hvdtrain.text import clipped

_FEWER_EXAMPLES = (
    "The epoch's order of examples is too large to hold. Make the dataset shorter, by letting "
    "each example hold several records."
)
_BY_PHRASE = {
    "'lengths' argument should be a 1D CPU": (
        "A batch's tensors are moved to the GPU, but these lengths must stay on the CPU. Name "
        "their key, attribute or position in the batch: 'batch.keep_on_host=[lengths]'."
    ),
    "device type tensor to numpy": (
        "Call .cpu() on the tensor first. If it is a field of the batch that the GPU never needs, "
        "name its key, attribute or position: 'batch.keep_on_host=[NAME]'."
    ),
    "Expected all tensors to be on the same device": (
        "Only parameters, buffers and the batch are moved to the GPU. Keep other tensors with "
        "register_buffer, make new ones with device=x.device, and give a batch class of your own "
        "a method to(device)."
    ),
    "does not have a deterministic implementation": (
        "train.exact allows only deterministic GPU kernels. Replace that operation, or set "
        "train.exact=false."
    ),
    **dict.fromkeys(
        ("mixed torch.Tensor and DTensor", "data is not allocated yet", "storage of size 0"),
        "Under train.shard=weights, a sharded layer's weights are gathered only during its own "
        "forward and backward pass, and this code uses them outside it. In train.shard_units, "
        "name modules whose forward contains that use, or set train.shard=optimizer.",
    ),
    "FSDP does not support deepcopy": (
        "A model cannot be deep-copied under train.shard=weights. Copy its state_dict, or for a "
        "moving average set train.ema_decay. Or set train.shard=optimizer."
    ),
    "Default process group has not been initialized": NO_COLLECTIVES,
    "Horovod has not been initialized": NO_COLLECTIVES,
    "does not currently support double backward": (
        "torch.compile cannot take a gradient of a gradient, as a gradient penalty does. Put "
        "@torch.compiler.disable on that method, or set train.compile=false."
    ),
    "Expected more than 1 value per channel": (
        "BatchNorm needs two examples in every forward pass, and batch.split divides each "
        "microbatch among several. Raise batch.size, lower batch.split, or use GroupNorm."
    ),
    "nll_loss2d_forward": (
        "Reshape the logits to (rows, classes), for which cross_entropy is deterministic."
    ),
}


def gpu_fault() -> str | None:
    """Return the error that has ended this rank's use of its GPU, if one has.

    The exception in hand may not say: cuBLAS, cuDNN and NCCL give it names of their own.
    """
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.current_stream().query()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def with_advice(error: BaseException) -> str:
    """Return an error's traceback with a remedy below it, if one is known."""
    text = clipped("".join(traceback.format_exception(error)).rstrip())
    said = "".join(traceback.format_exception_only(error))  # str(error) itself may fail
    if isinstance(error, MemoryError) or is_out_of_memory(said):
        remedy = _FEWER_EXAMPLES if activity.phase == PLANNING else LESS_MEMORY
        return f"{text}\nMemory ran out. {remedy}"
    if fault := gpu_fault():
        examples = "; ".join(activity.examples_in_flight[-4:])
        lines = [f"This rank's GPU has failed ({fault})."]
        lines += [f"Its latest examples were {examples}."] * bool(examples)
        lines += [
            "If a kernel caused that, look for a label, token or index out of range. CUDA reports "
            "late: to find the line, run again with cluster.env.CUDA_LAUNCH_BLOCKING=1."
        ]
        return f"{text}\n{' '.join(lines)}"
    if is_transient(error):
        return f"{text}\n{MAY_PASS}"
    return "\n".join([text, *(remedy for key, remedy in _BY_PHRASE.items() if key in said)])
