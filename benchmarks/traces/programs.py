"""The PyTorch programs that record.py traces. Weights and inputs are random."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.fsdp
import transformers

VOCABULARY = 32_000


def make_model(device: str, config: Any, dtype: Any, **options: Any) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)


def llama_config(layers: int, width: int) -> Any:
    return transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        max_position_embeddings=4096,
    )


def tokens(device: str, batch: int, length: int) -> Any:
    return torch.randint(VOCABULARY, (batch, length), device=device)


def train(device: str, model: Any, batch: int, lengths: list[int]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model.train()
    for length in lengths:
        inputs = tokens(device, batch, length)
        model(input_ids=inputs, labels=inputs, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def recompute_train(device: str) -> None:
    """Each layer's activations are computed again in the backward pass."""
    model = make_model(device, llama_config(layers=12, width=1024), torch.bfloat16)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    train(device, model, 4, [1536, 2048, 1100, 1800, 2048, 900, 1664, 1300])


def moe_train(device: str) -> None:
    """The router gives each expert a different number of tokens in each step."""
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=2048,
        num_hidden_layers=6,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    model = make_model(device, config, torch.bfloat16, experts_implementation="eager")
    train(device, model, 4, [1024] * 6)


def fsdp2_train(device: str) -> None:
    """One rank, with float32 shards that each layer casts to bfloat16 while it runs."""
    distributed = torch.distributed
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    mesh = distributed.device_mesh.init_device_mesh(device, (1,))
    policy = distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = make_model(device, llama_config(layers=10, width=1024), torch.float32)
    for module in (*model.model.layers, model):
        distributed.fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    train(device, model, 4, [1024, 768, 1280, 1024, 896, 1152, 640, 1280])
    distributed.destroy_process_group()


@dataclass
class Batch:
    inputs: Any
    steps_left: int
    cache: Any = None


def llama_serve(device: str) -> None:
    """Three batches of requests take turns. Each step copies a batch's KV cache to a longer one."""
    model = make_model(device, llama_config(layers=6, width=2048), torch.bfloat16).eval()
    choose = random.Random(0)
    batches: list[Batch] = []
    with torch.inference_mode():
        for _ in range(26):
            if len(batches) < 3:
                prompts = tokens(device, choose.randint(2, 12), choose.randint(100, 3000))
                batches.append(Batch(prompts, steps_left=choose.randint(3, 9)))
            for batch in batches:
                output = model(batch.inputs, past_key_values=batch.cache, logits_to_keep=1)
                batch.inputs, batch.cache = output.logits.argmax(-1), output.past_key_values
                batch.steps_left -= 1
            batches = [batch for batch in batches if batch.steps_left > 0]


PROGRAMS: dict[str, Callable[[str], None]] = {
    program.__name__: program for program in (recompute_train, moe_train, fsdp2_train, llama_serve)
}
