"""One CUDA kernel for every operation: check the rules, and let the CPU's kernel compute."""

import contextlib
import functools

import torch

from standin import device, rules, shim, traffic

# The device's random numbers, apart from the host's.
generator = torch.Generator()
library = torch.library.Library("aten", "IMPL")

# torch would split these into parts that have lost what the rules need, or that need cuDNN.
_WHOLE = ("copy_", "convolution", "convolution_backward")
# CUDA checks their indices on the device, and says so only later.
_ASSERTING = rules.INDEXING | {"index_select", "gather", "nll_loss_forward", "nll_loss_backward"}
_ASSERTING |= {"embedding_dense_backward"}


def register():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        wanted = has("CPU") or name in _WHOLE or name.startswith("_foreach_")
        if namespace == "aten" and wanted and not has("CUDA"):
            library.impl(name, functools.partial(_kernel, name), "CUDA")
    # There are no sparse tensors, so a sparse embedding gets a dense gradient.
    library.impl("embedding_sparse_backward", torch.ops.aten.embedding_dense_backward, "CUDA")


def _kernel(qualified, /, *args, **kwargs):
    name, op, compute = _operation(qualified)
    given = list(rules.tensors_in((*args, *kwargs.values())))
    on_gpu = [tensor for tensor in given if tensor.is_cuda]
    rules.check(name, op, args, kwargs, given)
    if not op.is_view:
        device.check_use(name, on_gpu)
    if (asked := kwargs.get("device")) is not None:
        if asked.index not in (None, shim.chosen):
            raise RuntimeError(f"{name} asks for {asked}, but this process has cuda:{shim.chosen}")
        kwargs["device"] = torch.device("cpu")
    draws = torch.Tag.nondeterministic_seeded in op.tags
    randomness = _device_randomness(kwargs.get("generator")) if draws else contextlib.nullcontext()
    with shim.on_host(on_gpu), randomness:
        result = compute(*args, **kwargs)
    made = [t for t in rules.tensors_in([result]) if not any(t is each for each in given)]
    shim.relabel(made, True)
    if not op.is_view:
        device.note_results(made)
        traffic.note(name, args, made or given)
    return result


@functools.cache
def _operation(qualified):
    """Return an operation's name, its overload, and what computes it on the host."""
    name, _, overload = qualified.partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    if name in ("_softmax", "_log_softmax") and not overload:
        # Only CUDA's kernels go from half to float.
        return name, op, lambda x, dim, widen: op(x.float() if widen else x, dim, False)
    if name.endswith("softmax_backward_data") and not overload:
        return name, op, lambda grad, y, dim, dtype: op(grad, y, dim, grad.dtype).to(dtype)
    if name in _ASSERTING:
        return name, op, functools.partial(_asserting, op)
    # A number in a tensor's place arrives unwrapped, and only another overload takes it back.
    unwrapped = name in ("remainder", "remainder_", "fmod") or name.startswith("bitwise_")
    return name, op, op.overloadpacket if unwrapped else op


def _asserting(op, *args, **kwargs):
    def zeroed(value):
        if isinstance(value, list):
            return list(map(zeroed, value))
        return value * 0 if torch.is_tensor(value) and value.dtype == torch.int64 else value

    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if "out of bounds" not in str(error) and "out of range" not in str(error):
            raise
        device.fire_assert("index out of bounds")
        return op(args[0], *map(zeroed, args[1:]), **kwargs)


@contextlib.contextmanager
def _device_randomness(explicit):
    if explicit:
        shim.relabel_generator(explicit, False)
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)
        if explicit:
            shim.relabel_generator(explicit, True)
