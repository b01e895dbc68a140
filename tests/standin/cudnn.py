"""Recurrent layers and attention, for which CUDA has kernels and rules of its own."""

import functools

import torch
from torch.nn import functional

from standin import rules, shim, traffic
from standin.kernels import library


def register():
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        layer = functools.partial(_layer, getattr(torch._VF, name))
        setattr(torch._VF, name, layer)
    attention = functools.partial(_attention, functional.scaled_dot_product_attention)
    functional.scaled_dot_product_attention = attention
    torch.nn.RNNBase.flatten_parameters = _flatten_parameters
    library.impl("_thnn_fused_lstm_cell", _fused_lstm_cell, "CUDA")  # forward only


class _Move(torch.autograd.Function):
    """A differentiable copy to or from the host, which is no wait."""

    @staticmethod
    def forward(ctx, x, to_gpu, dtype):
        ctx.back = (not to_gpu, x.dtype)
        with shim.on_host([] if to_gpu else [x]):
            moved = x.to(dtype, copy=True)
        shim.relabel([moved] * to_gpu, True)
        return moved

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, *ctx.back), None, None


def _layer(on_host, x, *rest):
    # A packed sequence has its batch sizes next, and they stay on the host.
    packed = torch.is_tensor(rest[0]) and rest[0].dtype == torch.int64
    sizes, (state, weights, *options) = rest[:packed], rest[packed:]
    inputs = list(rules.tensors_in([x, state, weights]))
    if not any(tensor.is_cuda for tensor in inputs):
        return on_host(x, *rest)
    if not all(tensor.is_cuda for tensor in inputs):
        raise RuntimeError("Input and hidden or parameter tensors are not at the same device")
    if not all(tensor.is_contiguous() for tensor in rules.tensors_in([state])):
        raise RuntimeError("rnn: hx is not contiguous")
    mixed, training = torch.is_autocast_enabled("cuda"), options[3]
    if not mixed and len({tensor.dtype for tensor in inputs}) > 1:
        raise RuntimeError("Input and hidden or parameter tensors are not the same dtype")
    # Autocast gives cuDNN fp16, whichever type it was asked for.
    dtype, wide = torch.float16 if mixed else x.dtype, torch.promote_types(x.dtype, torch.float32)

    def fetch(value):
        return _Move.apply(value, False, wide) if torch.is_tensor(value) else [*map(fetch, value)]

    def refuse_backward(_):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    outputs = on_host(fetch(x), *sizes, fetch(state), fetch(weights), *options)
    outputs = tuple(_Move.apply(output, True, dtype) for output in outputs)
    traffic.note_layer("cudnn_rnn", outputs[0])
    if outputs[0].requires_grad and not training:
        outputs[0].grad_fn.register_prehook(refuse_backward)
    return outputs


def _attention(on_host, *args, **kwargs):
    """Use the CPU's fused kernel, where torch would fall back on a formula with other rounding."""
    inputs = list(rules.tensors_in((*args, *kwargs.values())))
    if not all(tensor.is_cuda for tensor in inputs):
        return on_host(*args, **kwargs)
    mixed = torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if mixed else inputs[0].dtype

    def fetch(value):
        if not torch.is_tensor(value):
            return value
        return _Move.apply(
            value, False, dtype if mixed and value.is_floating_point() else value.dtype
        )

    output = on_host(*map(fetch, args), **{name: fetch(value) for name, value in kwargs.items()})
    output = _Move.apply(output, True, dtype)
    traffic.note_layer("attention", output)
    return output


@torch.no_grad()
def _flatten_parameters(module):
    """Make all of a layer's weights views of one storage, as cuDNN wants them."""
    weights = module._flat_weights
    if all(torch.is_tensor(weight) and weight.is_cuda for weight in weights):
        flat = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.set_(part.view_as(weight))


def _fused_lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    if len({tensor.dtype for tensor in (inputs, hidden, cell)}) > 1:
        raise RuntimeError("_thnn_fused_lstm_cell: the inputs differ in dtype")
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    into, forget, new, out = (gates := inputs + hidden).chunk(4, 1)
    cell = forget.sigmoid() * cell + into.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell, gates
