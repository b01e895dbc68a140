"""What an evaluation and a resume put back, and how."""

import torch
from harness import toy, train
from torch import nn

from hvdtrain.checkpoint import replicas
from hvdtrain.checkpoint.format import ON_DEVICE, Snapshot
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.distributed.world import World
from hvdtrain.modes import eval_mode


class Switching(nn.Sequential):
    """Changes more than a flag in train(), as transformers' kernels and merged adapters do."""

    def train(self, mode=True):
        self.kernels = "training" if mode else "inference"
        return super().train(mode)


def test_modes_are_restored_through_train_with_frozen_children_left_so():
    shared = nn.Dropout()
    frozen = Switching(nn.BatchNorm1d(2))
    model = Switching(Switching(frozen, shared), Switching(shared)).train()
    frozen.eval(), shared.eval()
    with eval_mode(model):
        assert model[0].kernels == "inference"
    assert [each.kernels for each in (model, model[0], frozen)] == ["training"] * 2 + ["inference"]
    assert not frozen[0].training and not shared.training and model[1].training


class Recording(World):
    """Rank 0 notes what it sends in `wire`, and rank 1 then takes it from there."""

    size = 2

    def __init__(self, rank, wire):
        self.rank, self.wire = rank, wire

    def broadcast_object(self, value):
        return self.wire.pop(0) if self.rank else self.wire.append(value) or value

    def broadcast(self, tensor, name):
        tensor.copy_(self.broadcast_object(tensor.clone()))


def test_other_ranks_hold_no_second_copy_of_a_checkpoint():
    weights, wire = {"w": torch.randn(3, 3), "grown": torch.ones(5)}, []
    moments = {"step": torch.tensor(4.0), "mean": torch.ones(3, 3), "table": torch.ones(2).numpy()}
    state = {"optimizer": {"w": moments}, "metadata": {"tokenizer": b"abc"}}
    first = SharedSnapshot.of(Recording(0, wire), Snapshot.of(weights, state))
    second = SharedSnapshot.of(Recording(1, wire), None)
    assert first.take("metadata") == second.take("metadata") == state["metadata"]
    assert all(tensor.is_meta for tensor in (*second._weights.values(), *second._tensors.values()))

    own = {"w": torch.zeros(3, 3), "grown": torch.zeros(2)}
    first.take_weights({})
    received = second.take_weights(into=own)
    assert received["w"] is own["w"]
    torch.testing.assert_close(received, weights)
    first.take("optimizer")
    torch.testing.assert_close(second.take("optimizer"), state["optimizer"])
    assert second.take("optimizer") is None


def test_broadcast_needs_one_small_buffer_whatever_the_shapes_and_strides(monkeypatch):
    monkeypatch.setattr(replicas, "_BATCH_BYTES", 256)
    sent = {"flag": torch.tensor([True] * 3), "wide": torch.randn(1, 3, 100).double()}
    sent |= {"count": torch.tensor(7), "kernel": torch.randn(9, 4, 2, 2), "none": torch.ones(0)}
    sent |= {f"bias{n}": torch.randn(3).bfloat16() for n in range(40)}
    own, wire = {name: torch.zeros_like(each) for name, each in sent.items()}, []
    own["kernel"] = own["kernel"].contiguous(memory_format=torch.channels_last)
    replicas.broadcast_state(Recording(0, wire), sent)
    assert max(map(len, wire)) <= 256 and len(wire) < 20
    replicas.broadcast_state(Recording(1, wire), own)
    torch.testing.assert_close(own, sent, rtol=0, atol=0)


def test_large_state_goes_to_the_device_and_other_state_to_where_it_was():
    device, state = torch.device("meta"), {"vector": torch.ones(2), "scalar": torch.tensor(1.0)}
    snapshot = Snapshot.of({}, {"large": {**state, "array": torch.ones(2).numpy()}, "hook": state})
    was_on_gpu = [name for name in snapshot.tensors if name.startswith("state.hook.scalar")]
    snapshot.structure["dict"].append((ON_DEVICE, {"list": was_on_gpu}))
    saved = SharedSnapshot(World(), snapshot)
    large, hook = saved.take("large", device, large=True), saved.take("hook", device)
    assert large["vector"].is_meta and large["scalar"] == 1 and large["array"].sum() == 2
    assert hook["scalar"].is_meta and not hook["vector"].is_meta


def test_lstm_trains_in_half_precision_on_any_cpu(tmp_path):
    settings = toy("sentences", "model._target_=strangers.Recurrent", "train.epochs=1")
    run = train(tmp_path, "-m", *settings, "train.precision=bf16,fp16")
    assert run.result.stdout.count("Finished") == 2
