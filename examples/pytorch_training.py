"""Trains a small model on holdfast, eagerly and then from a CUDA graph."""

import torch

import holdfast

holdfast.torch.install()

model = torch.nn.Linear(64, 1, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.randn(1024, 64, device="cuda")


def step() -> torch.Tensor:
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    loss.backward()
    optimizer.step()
    return loss.detach()


first = step().item()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    loss = step()
for _ in range(100):
    graph.replay()

assert loss.item() < first / 100
print(f"loss {first:.3g} -> {loss.item():.3g}")
print(f"PyTorch's tensors peaked at {torch.cuda.max_memory_allocated()} bytes")
print(holdfast.torch.stats())
