"""What CUDA refuses and the CPU accepts, and which operations make the host wait."""

import torch

from standin import device

INDEXING = {"index", "index_put_", "_index_put_impl_", "_unsafe_index"}
# Beside pointwise operations, these take a 0-dimensional tensor from the host.
TAKE_HOST_SCALARS = INDEXING | {"fill_", "masked_fill_", "index_fill_", "where"}
# Their result, or its shape, depends on values on the device.
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "masked_scatter_backward"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "_ctc_loss"),
}
NONDETERMINISTIC = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "upsample_bicubic2d_backward", "grid_sampler_2d_backward"),
    *("nll_loss2d_forward", "_ctc_loss_backward", "put_", "histc"),
}
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "addmv", "addmv_", "dot"}


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def check(name, op, args, kwargs, given):
    if name == "copy_":
        return _copy(*args)
    strays = [tensor for tensor in given if not tensor.is_cuda]
    if name in INDEXING:
        indices = _indices(name, args)
        strays = [tensor for tensor in strays if not any(tensor is index for index in indices)]
    if torch.Tag.pointwise in op.tags or name in TAKE_HOST_SCALARS or name.startswith("_foreach"):
        written = (args[0] if name.endswith("_") else None, kwargs.get("out"))
        strays = [t for t in strays if t.dim() or any(t is each for each in written)]
    if strays:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"cuda and cpu! (in {op})"
        )
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator) and value.device.type != "cuda":
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in PRODUCTS and device.asserted:
        raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm")
    if name in PRODUCTS and not (given[0].is_floating_point() or given[0].is_complex()):
        raise RuntimeError(f'"{name}_cuda" not implemented for {given[0].dtype}')
    if name in NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation")
    if name.startswith(("_fused_adam", "_fused_sgd")):
        _same_layouts([each for each in args[:4] if isinstance(each, list) and each])
    if name in WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        device.wait(name)


def _copy(target, source, non_blocking=False):
    if target.is_cuda == source.is_cuda or not target.numel():
        return
    is_pinned = (source if target.is_cuda else target).is_pinned()
    device.copies.append((target.is_cuda, is_pinned, target.nbytes, device.caller()[0]))
    if not non_blocking or not (target.is_cuda or is_pinned):
        device.wait("a copy to the device" if target.is_cuda else "a copy to the host")


def _indices(name, args):
    """Return the index tensors, which may be on the host at the price of a wait."""
    if not args[0].is_cuda:
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    indices = list(tensors_in(args[1]))
    # x[mask] = number becomes masked_fill_.
    fills = name != "index" and len(indices) == 1 and not args[2].is_cuda and args[2].numel() == 1
    for index in indices:
        if not index.is_cuda:
            device.wait("an index on the host")
        elif index.dtype == torch.bool and not fills:
            device.wait("a boolean mask")
    return indices


def _same_layouts(lists):
    def layout(tensor):
        sides = zip(tensor.stride(), tensor.shape, strict=True)
        return tensor.dtype, *(stride for stride, size in sides if size > 1)

    if any(len(set(map(layout, group))) > 1 for group in zip(*lists, strict=True)):
        raise RuntimeError("params, grads and state must have same dtype, device, and layout")
