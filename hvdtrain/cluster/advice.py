"""What to do about errors whose own text does not say."""

from hvdtrain.activity import activity
from hvdtrain.errors import LESS_MEMORY, is_out_of_memory

_KERNEL_ERRORS = ("device-side assert", "illegal memory access", "unspecified launch failure")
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
}


def is_kernel_error(error: BaseException) -> bool:
    return any(phrase in str(error) for phrase in _KERNEL_ERRORS)


def with_advice(text: str, error: BaseException) -> str:
    """Return an error's traceback with a remedy below it, if one is known."""
    if is_out_of_memory(error):
        return f"{text}\nMemory ran out. {LESS_MEMORY}"
    if is_kernel_error(error):
        examples = "; ".join(names() for names in activity.on_device[-4:])
        return (
            f"{text}\nA kernel failed on this rank's GPU"
            f"{f', whose latest examples were {examples}' if examples else ''}. The usual cause is "
            "a label, token or index out of range. CUDA reports it late: for the true line, run "
            "again with cluster.env.CUDA_LAUNCH_BLOCKING=1."
        )
    return "\n".join([text, *(remedy for key, remedy in _BY_PHRASE.items() if key in str(error))])
