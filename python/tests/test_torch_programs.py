"""Real programs give the same bits as on PyTorch's allocator, with the GPU held behind the host."""

import contextlib
import copy
import datetime
import gc
import os
import tempfile

import pytest
from processes import MIB
from scenarios import compare, require_same, run, run_together
from tensors import digest, empty, filled, release_memory, stall, torch, values

import holdfast

pytestmark = [pytest.mark.needs("torch"), pytest.mark.timeout(240)]
SETTINGS = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}


def held_back(module, seconds=0.02):
    """Stalls the GPU before each forward pass of the module."""
    module.register_forward_pre_hook(lambda *_: stall(seconds))
    return module


def layers(width=256, depth=4):
    nn = torch.nn
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(held_back(block, 0.005) for block in blocks))


def prefetched(batches):
    """Yields each batch on the GPU, while a side stream already copies and prepares the next."""
    side, ready = torch.cuda.Stream(), []
    for batch in batches:
        with torch.cuda.stream(side):
            ready.append(
                (batch.pin_memory().to("cuda", non_blocking=True) * 2, side.record_event())
            )
        if len(ready) == 2:
            tensor, copied = ready.pop(0)
            torch.cuda.current_stream().wait_event(copied)
            tensor.record_stream(torch.cuda.current_stream())
            yield tensor


@contextlib.contextmanager
def process_group(name):
    world = int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group(
        "nccl" if world == 1 else "gloo",
        init_method=f"file://{os.environ['STORE']}-{name}",
        rank=int(os.environ["RANK"]),
        world_size=world,
        timeout=datetime.timedelta(seconds=40),
    )
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def train_on_prefetched_batches(model):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    data = torch.Generator().manual_seed(torch.distributed.get_rank())
    # A batch has the size of a layer's parameters, so each could take the other's block.
    for batch in prefetched(torch.randn(257, 256, generator=data) for _ in range(11)):
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    losses = torch.stack(losses).tolist()
    assert losses[-1] < losses[0]
    return losses


def fsdp2():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    with process_group("fsdp2") as group:
        model, mesh = layers().cuda(), DeviceMesh.from_group(group, "cuda")
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        losses = train_on_prefetched_batches(model)
        return losses, digest(*(parameter.to_local() for parameter in model.parameters()))


def ddp():
    with process_group("ddp"):
        model = torch.nn.parallel.DistributedDataParallel(layers().cuda(), bucket_cap_mb=0.3)
        return train_on_prefetched_batches(model), digest(*model.parameters())


@pytest.mark.parametrize("world", [1, 2], ids=["one_nccl_rank", "two_gloo_ranks"])
def test_distributed_training(world, tmp_path):
    shared = {**SETTINGS, "WORLD_SIZE": str(world)}
    processes = [
        (allocator, {**shared, "RANK": str(rank), "STORE": str(tmp_path / allocator)})
        for allocator in ("native", "holdfast")
        for rank in range(world)
    ]
    results = run_together(fsdp2, ddp, processes=processes)
    for rank in range(world):
        require_same(results[rank], results[world + rank])


def language_model():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
        eos_token_id=None,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config)


def hugging_face_trainer():
    import transformers

    torch.use_deterministic_algorithms(True)
    model = held_back(language_model())
    data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (32, 24))]
    untrained = digest(*model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=8,
            per_device_train_batch_size=4,
            logging_nan_inf_filter=False,  # The filter would wait for the GPU at each step.
            skip_memory_metrics=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        outcome = transformers.Trainer(model, arguments, train_dataset=data).train()
    assert outcome.metrics["train_mem_gpu_alloc_delta"] > 0
    assert digest(*model.parameters()) != untrained
    return outcome.training_loss, digest(*model.parameters())


def from_pretrained_with_a_device_map():
    import transformers

    tokens, results = torch.randint(128, (2, 16)).cuda(), []
    with tempfile.TemporaryDirectory() as folder:
        language_model().save_pretrained(folder)
        for device_map in ("cuda", "auto"):
            model = transformers.LlamaForCausalLM.from_pretrained(folder, device_map=device_map)
            assert model.device.type == "cuda"
            results.append(digest(held_back(model)(tokens).logits))
    return results


@pytest.mark.needs("transformers", "accelerate")
def test_hugging_face_training_and_loading():
    compare(hugging_face_trainer, from_pretrained_with_a_device_map, **SETTINGS)


def graph_trees():
    """The manager of the graphs that torch.compile has captured."""
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(0, create_if_none_exists=False)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert manager is not None
    assert any(manager.roots.values())
    return manager


def generate_with_a_static_cache():
    """The library compiles the decoding step, with CUDA graphs."""
    model, texts = language_model().cuda().eval(), []
    for prompt in torch.randint(1, 128, (2, 2, 8)):
        tokens = prompt.cuda()
        stall(0.1)
        text = model.generate(tokens, max_new_tokens=12, cache_implementation="static")
        texts.append(text.tolist())
    graph_trees()
    return texts


@pytest.mark.needs("transformers")
def test_hugging_face_generation():
    compare(generate_with_a_static_cache, **SETTINGS)


def lightning_fit():
    import lightning
    from lightning.pytorch.callbacks import DeviceStatsMonitor
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.losses = layers(), []

        def training_step(self, batch):
            loss = (self.layers(batch) - batch).square().mean()
            self.losses.append(loss.detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model = Autoencoder()
    loader = torch.utils.data.DataLoader(torch.randn(200, 256), batch_size=48, pin_memory=True)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=1,
            precision="bf16-mixed",
            max_epochs=2,
            callbacks=[DeviceStatsMonitor()],
            logger=CSVLogger(folder),
            log_every_n_steps=5,
            plugins=[LightningEnvironment()],  # Otherwise it would start MPI to look for a cluster.
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, loader)
    return torch.stack(model.losses).tolist(), digest(*model.parameters())


@pytest.mark.needs("lightning")
def test_lightning():
    compare(lightning_fit, **SETTINGS)


def small_integers(*shape):
    """Sums of these are exact, so the bits do not depend on which kernels autotuning picks."""
    return torch.randint(-1, 2, shape, device="cuda").float()


def train_compiled(mode):
    from torch._inductor import config

    torch.compiler.reset()
    config.test_configs.max_mm_configs = 2

    def loss_of(weights, batch):
        return ((batch @ weights[0]).relu() @ weights[1] * batch).sum()

    def train(function, weights, batches):
        losses = []
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            stall(0.02)
            loss = function(weights, batch)
            loss.backward()
            losses.append(loss.detach().clone())
            for weight in weights:
                weight.detach().sub_(weight.grad.sign()).clamp_(-2, 2)
                weight.grad = None
        return torch.stack(losses).tolist(), digest(*weights)

    weights = [small_integers(32, 32).requires_grad_() for _ in range(2)]
    batches = [small_integers(32, 32) for _ in range(6)]
    eager = train(loss_of, copy.deepcopy(weights), batches)
    assert train(torch.compile(loss_of, mode=mode), weights, batches) == eager
    if mode in ("reduce-overhead", "max-autotune"):
        graph_trees()
    return eager


def compile_default():
    return train_compiled("default")


def compile_reduce_overhead():
    return train_compiled("reduce-overhead")


def compile_max_autotune():
    return train_compiled("max-autotune")


def compile_max_autotune_without_graphs():
    return train_compiled("max-autotune-no-cudagraphs")


def compile_reduce_overhead_with_branches():
    """A new branch after a replay makes the allocator go back to a checkpoint of the pool."""
    torch.compiler.reset()

    def trunk(x):
        return x + 1, x * 2

    def left(x):
        return x * 3 + 1

    def right(x):
        return torch.cat([x, -x])

    def walk(functions, x, path):
        kept, dropped = functions[0](x)
        tip = functions[path[0]](dropped)
        del dropped
        return torch.cat([functions[path[1]](tip), kept])

    eager = (trunk, left, right)
    compiled = [torch.compile(each, mode="reduce-overhead", dynamic=False) for each in eager]
    results, others = [], []
    for path in [(1, 1)] * 3 + [(2, 1)] * 3 + [(1, 2)] * 3 + [(1, 1), (2, 1), (1, 2)]:
        torch.compiler.cudagraph_mark_step_begin()
        x = small_integers(300_000)
        stall(0.01)
        others.append(filled(x.nbytes, 7))
        results.append((walk(compiled, x, path), walk(eager, x, path)))
    assert all(actual.equal(expected) for actual, expected in results)
    assert values(*others) == {7}
    assert graph_trees().debug_checkpointing_counter > 0
    return digest(*(actual for actual, _ in results))


def test_compile():
    compare(compile_default, compile_reduce_overhead, compile_reduce_overhead_with_branches)


def test_compile_with_autotuning():
    compare(compile_max_autotune, compile_max_autotune_without_graphs)


def training_recovers_from_a_full_gpu():
    model, losses = layers(width=1024, depth=8).cuda(), []

    def step(rows):
        torch.manual_seed(len(losses))
        model.zero_grad()
        loss = model(torch.randn(rows, 1024, device="cuda")).square().mean()
        loss.backward()
        for parameter in model.parameters():
            parameter.detach().sub_(parameter.grad, alpha=0.1)
        losses.append(loss.detach())

    step(64)
    with torch.cuda.stream(torch.cuda.Stream()):
        ballast = empty(torch.cuda.mem_get_info()[0] - 1150 * MIB)
    for _ in range(2):
        # Each layer keeps 256 MiB, so the forward pass fails halfway.
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
            step(65536)
        gc.collect()
        step(64)
    del ballast  # Its memory is now cached for another stream.
    step(65536)
    return torch.stack(losses).tolist(), digest(*model.parameters())


def a_deleted_mem_pool_reaches_the_driver():
    free, pool = torch.cuda.mem_get_info()[0], holdfast.torch.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        empty(free * 3 // 5)
    assert torch.cuda.mem_get_info()[0] < free // 2
    del pool
    release_memory()
    assert torch.cuda.mem_get_info()[0] > free - 256 * MIB
    return filled(free * 3 // 5, 1)[-1].item()


@pytest.mark.whole_gpu
def test_filling_the_gpu():
    scenarios = training_recovers_from_a_full_gpu, a_deleted_mem_pool_reaches_the_driver
    expected = run(*scenarios, allocator="native", **SETTINGS)
    require_same(expected, run(*scenarios, **SETTINGS))
