"""PyTorch's tensors and graphs in chosen resources, in growable buffers, and through pauses."""

import gc
from pathlib import Path

import pytest
from processes import MIB, python
from scenarios import run
from tensors import digest, empty, filled, release_memory, stall, torch, values

import holdfast

pytestmark = pytest.mark.needs("torch")


def used(resource):
    return resource.stats().used_bytes


def captured(work, **options):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def two_models_share_nothing_that_pauses():
    """It comes first, so that cuBLAS's workspaces and the generator's state are made in a block."""
    models = []
    for _ in range(2):
        resource = holdfast.Resource()
        with holdfast.torch.use(resource):
            layer = torch.nn.Linear(1024, 1024, device="cuda").requires_grad_(False)
            inputs = torch.ones(16, 1024, device="cuda")

            def work(layer=layer, inputs=inputs):
                return layer(inputs) @ layer.weight, torch.rand(9, device="cuda")

            models.append((resource, work, *captured(work), digest(work()[0])))
        assert used(resource) < 16 * MIB  # A workspace takes more on recent GPUs.
        resource.pause()
    for resource, work, graph, (product, noise), expected in reversed(models):
        resource.resume()
        graph.replay()
        assert digest(product) == digest(work()[0]) == expected
        assert len(set(noise.tolist())) == 9
        resource.pause()


def a_backward_pass_follows_the_block():
    resource = holdfast.Resource()
    weights = torch.ones(4 * MIB, device="cuda", requires_grad=True)
    before = used(holdfast.default())
    with holdfast.torch.use(resource):
        weights.square().sum().backward()
    assert (used(resource), used(holdfast.default())) == (weights.nbytes, before)
    assert torch.autograd.is_multithreading_enabled()
    assert values(weights.grad) == {2}


def tensors_keep_their_resource():
    release_memory()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with holdfast.torch.use(holdfast.Resource(limit=64 * MIB)):
        tensor = filled(32 * MIB, 3)
        with pytest.raises(torch.OutOfMemoryError):
            empty(40 * MIB)
    release_memory()
    assert torch.cuda.memory_allocated() - before[0] == tensor.nbytes
    assert values(tensor) == {3}
    del tensor
    release_memory()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before


def weights_wake_before_the_cache():
    weights, cache = holdfast.Resource(), holdfast.Resource()
    with holdfast.torch.use(weights):
        kept = filled(64 * MIB, 1)
        with holdfast.torch.use(cache):
            dropped = filled(64 * MIB, 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        kept.fill_(2)
    weights.pause()
    cache.pause(keep=False)
    weights.resume()
    assert values(kept) == {2}
    with holdfast.torch.use(cache), pytest.raises(RuntimeError, match="paused"):
        empty(1)
    cache.resume()
    assert values(dropped.fill_(4)) == {4}


def the_default_pauses_with_every_kind_of_pool():
    source, pool = filled(32 * MIB, 1), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        pooled = filled(32 * MIB, 5)
    graph, result = captured(lambda: source + 1 + 1)
    compiled = torch.compile(lambda x: (x + 1) * 2, mode="reduce-overhead")
    for _ in range(3):
        output = compiled(source)
    spares = [filled(MIB, 0) for _ in range(2)]
    for retain in (True, False):
        holdfast.default().pause()
        spares.pop()
        release_memory()
        assert torch.cuda.memory_reserved() == 0
        with pytest.raises(RuntimeError, match="paused"):
            empty(MIB)
        with pytest.raises(holdfast.Error, match="paused"), holdfast.torch.use(holdfast.Resource()):
            pass
        holdfast.default().resume(retain_host_copy=retain)
        assert values(output) == {4}
        graph.replay()
        output = compiled(source)
        assert (values(pooled), values(result), values(output)) == ({5}, {3}, {4})


def compiled_models_take_turns():
    """All graph trees of a device share one pool, which then lies in both resources."""
    models = []
    for value, function in enumerate((lambda x: x * 2 + 1, lambda x: x * 3 - 1), 1):
        resource = holdfast.Resource()
        with holdfast.torch.use(resource):
            source = filled(8 * MIB, value)
        models.append((resource, torch.compile(function, mode="reduce-overhead"), source))
        resource.pause()
    for _ in range(3):
        for (resource, compiled, source), expected in zip(models, (3, 5), strict=True):
            resource.resume()
            with holdfast.torch.use(resource):
                for _ in range(2):
                    assert values(compiled(source)) == {expected}
            resource.pause()


def a_pause_spares_another_resources_capture():
    resource, source = holdfast.Resource(), filled(MIB, 1)
    with holdfast.torch.use(resource):
        tensor = filled(8 * MIB, 6)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source + 1
        resource.pause()
        resource.resume()
    graph.replay()
    assert (values(result), values(tensor)) == ({2}, {6})


def a_growable_buffer_is_a_tensor():
    buffer = holdfast.GrowableBuffer(1 << 30)
    assert torch.from_dlpack(buffer).shape == (0,)
    buffer.resize(4 * MIB)
    early = torch.from_dlpack(buffer).view(torch.float32).zero_()
    graph, _ = captured(lambda: early.add_(1))
    buffer.resize(100 * MIB)
    late = torch.from_dlpack(buffer).view(torch.float32)
    late[MIB:] = 2
    graph.replay()
    assert early.data_ptr() == late.data_ptr() == buffer.address
    buffer.resize(0)
    buffer.shrink_to_fit()
    del buffer
    release_memory()
    assert values(late) == {2}


def a_graph_keeps_the_pages_that_it_took_in_its_capture():
    buffer, result = holdfast.GrowableBuffer(64 * MIB), filled(32 * MIB, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer.resize(32 * MIB)
        result.copy_(torch.from_dlpack(buffer).fill_(8))
    buffer.resize(0)
    buffer.shrink_to_fit()
    del buffer
    release_memory()
    graph.replay()
    assert values(result) == {8}


def a_buffer_may_die_in_a_capture():
    buffer, source = holdfast.GrowableBuffer(64 * MIB), filled(MIB, 1)
    buffer.resize(8 * MIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del buffer
        gc.collect()
        result = source + 1
    graph.replay()
    assert values(result) == {2}


def only_device_memory_can_be_chosen():
    with (
        pytest.raises(holdfast.Error, match="pinned"),
        holdfast.torch.use(holdfast.default_pinned()),
    ):
        pass
    with pytest.raises(TypeError, match="Resource"), holdfast.torch.use(None):
        pass


def test_chosen_resources():
    run(
        two_models_share_nothing_that_pauses,
        a_backward_pass_follows_the_block,
        tensors_keep_their_resource,
        weights_wake_before_the_cache,
        a_pause_spares_another_resources_capture,
        only_device_memory_can_be_chosen,
    )


def test_graph_trees_in_chosen_resources():
    run(compiled_models_take_turns)


def test_pausing_the_default():
    run(the_default_pauses_with_every_kind_of_pool)


def test_growable_buffers():
    run(
        a_growable_buffer_is_a_tensor,
        a_graph_keeps_the_pages_that_it_took_in_its_capture,
        a_buffer_may_die_in_a_capture,
    )


def test_two_models_take_turns():
    output = python(Path(__file__).parents[2] / "examples/pytorch_two_models.py")
    assert output.count("as when alone") == 2
