"""Each private name of PyTorch still does what minitrain needs of it."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from minitrain import torch_private
from minitrain.config import from_settings
from minitrain.guards import gradients
from minitrain.runtime.world import World
from tests.allocations import AllocationLog
from tests.harness import ROOT, assert_same, merged, on_ranks, record, tiny, traced


def test_no_other_file_uses_a_private_name():
    private = re.compile(r"\b(torch|dist|dcp)(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _")
    of_objects = re.compile(
        r"(?<!self)\._(parameters|buffers|modules|get_\w+|\w*fsdp\w*|\w+_hooks|spec|version)\b"
    )
    texts = {path.name: path.read_text() for path in (ROOT / "minitrain").rglob("*.py")}
    users = {
        name for name, text in texts.items() if private.search(text) or of_objects.search(text)
    }
    assert users == {"torch_private.py"}


def interrupted_passes_and_held_back_gradients():
    """Both with PyTorch's own reset, and with ours for the versions that lack it."""
    mesh, x = dist.init_device_mesh("cpu", (2,)), torch.ones(2)
    for has_reset in (True, False):
        inner = fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh)
        root = fully_shard(nn.Sequential(inner, nn.Linear(2, 2, bias=False)), mesh=mesh)
        root(x).sum().backward()
        expected = [parameter.grad.to_local().clone() for parameter in root.parameters()]
        root.zero_grad()

        root.set_requires_gradient_sync(False)
        root(3 * x).sum().backward()
        with pytest.raises(RuntimeError):
            root(torch.ones(5))
        with pytest.MonkeyPatch.context() as patch:
            if not has_reset:
                patch.delattr(FSDPModule, "reset_iter_state", raising=False)
            torch_private.end_fsdp_passes(root)
        torch_private.drop_fsdp_gradients([root, inner])
        root.set_requires_gradient_sync(True)
        root(x).sum().backward()
        torch.testing.assert_close([p.grad.to_local() for p in root.parameters()], expected)


def collectives_and_the_fsdp_hook():
    world, group = World(from_settings({"job.device": "cpu"})), dist.group.WORLD
    x = torch.tensor([1.0, 2.0]) + 10 * world.rank
    assert torch_private.all_gather(x, group).tolist() == [1, 2, 11, 12]
    assert torch_private.all_reduce(x, "max", group).tolist() == [11, 12]
    assert torch_private.reduce_scatter(x, group).tolist() == [[12], [14]][world.rank]
    assert torch_private.all_to_all(x, None, None, group).tolist() == [[1, 11], [2, 12]][world.rank]

    layer = fully_shard(nn.Linear(2, 2, bias=False), mesh=dist.init_device_mesh("cpu", (2,)))
    torch_private.before_fsdp_reduces(layer, lambda found: found[0].full.grad.fill_(7))
    layer(x).sum().backward()
    interrupted_passes_and_held_back_gradients()
    return layer.weight.grad.to_local().tolist()


def test_collectives_and_the_fsdp_hook():
    assert on_ranks(2, collectives_and_the_fsdp_hook) == [[[7, 7]]] * 2


def trained_without_the_fsdp_names(settings):
    reached = []

    def moved(unit, hook):
        reached.append(torch_private.before_fsdp_reduces(object(), hook))

    gradients.before_fsdp_reduces = moved
    trace = record(settings)
    assert reached and not any(reached)
    return trace


@pytest.mark.slow
def test_training_goes_on_if_the_fsdp_names_move(tmp_path):
    settings = tiny(tmp_path) | {"training.steps": 1}
    assert_same(merged(on_ranks(2, trained_without_the_fsdp_names, settings)), traced(1, settings))


def root_of_a_slice():
    World(from_settings({"job.device": "cpu"}))
    mesh = dist.init_device_mesh("cpu", (1, 1), mesh_dim_names=("a", "b"))
    return torch_private.root_mesh(mesh["a"]).mesh_dim_names


def test_the_root_mesh():
    assert on_ranks(1, root_of_a_slice) == [("a", "b")]


def in_a_fake_world():
    torch_private.join_fake_world(5, 2048)
    return dist.get_rank(), dist.get_world_size()


def test_the_fake_world():
    assert on_ranks(1, in_a_fake_world) == [(5, 2048)]


def test_a_stored_tensor_is_found_behind_a_property():
    layer = nn.BatchNorm1d(2)
    expected = layer.weight, layer.running_mean
    layer.__class__ = type("Hiding", (nn.BatchNorm1d,), {"weight": property(lambda _: None)})
    for name, tensor in zip(("weight", "running_mean"), expected):
        assert torch_private.stored_tensor(layer, name) is tensor


def test_norms():
    assert torch_private.norms([torch.tensor([3.0, 4.0]), torch.ones(4)]) == [5, 2]


def test_softmax_backward():
    scores, grad = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    (expected,) = torch.autograd.grad(probs := scores.softmax(-1), scores, grad)
    torch.testing.assert_close(torch_private.softmax_backward(grad, probs.detach()), expected)


def test_compile_settings():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(1) or graph)
    for rows in (3, 4, 5):
        torch_private.let_sizes_vary(x := torch.ones(rows, 3), 0)
        double(x)
    assert len(graphs) == 1
    torch_private.allow_compiled_variants(64)
    for dims in range(3, 14):
        double(torch.ones([1] * dims))
    assert len(graphs) == 12


def test_the_partitioner_still_has_its_switches():
    assert on_ranks(1, torch_private.recompute_pointwise_results) == [None]  # a lost one raises


def test_the_allocator_still_takes_settings():
    with pytest.raises((ValueError, RuntimeError), match="True"):
        torch_private.configure_allocator("expandable_segments:Perhaps")


def test_allocations_are_counted_without_memory():
    with torch_private.shapes_only(), AllocationLog() as log:
        x = (torch.ones(2**40) + 1).view(2, -1)
        assert log.bytes_alive() == x.numel() * 4


def frozen_weights_in_place():
    World(from_settings({"job.device": "cpu"}))
    layer = fully_shard(nn.Linear(3, 2), mesh=dist.init_device_mesh("cpu", (1,)))
    weight, bias = layer.weight.requires_grad_(False), layer.bias
    torch_private.gather_in_place(layer, {weight})
    seen, x = [], torch.ones(1, 3, requires_grad=True)
    layer.register_forward_hook(lambda m, *_: seen.append(m.weight.data_ptr()), prepend=True)
    for _ in range(2):
        layer(x).square().sum().backward()
    assert seen == [weight.to_local().data_ptr()] * 2
    values = weight.to_local()
    torch.testing.assert_close(x.grad, 4 * (x @ values.T + bias.to_local()) @ values)


def test_one_rank_computes_on_frozen_weights_without_a_copy():
    on_ranks(1, frozen_weights_in_place)
