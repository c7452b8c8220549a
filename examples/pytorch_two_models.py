"""Two models take turns on a budget that fits only one, each with a graph and a growing cache."""

import torch

import holdfast

WIDTH, LAYERS, MIB = 4096, 4, 1 << 20


class Model:
    def __init__(self, seed, budget):
        self.resource = holdfast.Resource(budget=budget)
        self.cache = holdfast.GrowableBuffer(1 << 30, self.resource)
        torch.manual_seed(seed)
        with holdfast.torch.use(self.resource):
            self.weights = torch.randn(LAYERS, WIDTH, WIDTH, device="cuda").div_(WIDTH**0.5)
            self.state = torch.ones(64, WIDTH, device="cuda")
            self.advance()  # cuBLAS must have started before a capture.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.advance()

    def advance(self):
        hidden = self.state
        for layer in self.weights:
            hidden = torch.tanh(2 * hidden @ layer)
        self.state.copy_(hidden)

    def history(self):
        return torch.from_dlpack(self.cache).view(torch.float32).view(-1, *self.state.shape)

    def generate(self, steps):
        for _ in range(steps):
            self.graph.replay()
            self.cache.resize(self.cache.size + self.state.nbytes)
            self.history()[-1] = self.state


def main():
    holdfast.torch.install()
    budget = holdfast.Budget(400 * MIB)  # A model's weights take 256 MiB.
    models = []
    for seed in (1, 2):
        models.append(Model(seed, budget))
        models[-1].resource.pause()
    for _ in range(3):
        for model in models:
            model.resource.resume()
            model.generate(8)
            model.resource.pause()

    for seed, model in enumerate(models, 1):
        alone = Model(seed, budget=None)
        alone.generate(24)
        model.resource.resume()
        assert torch.equal(model.history(), alone.history())
        print(f"model {seed}: as when alone, in {budget.reserved_bytes // MIB} MiB")
        model.resource.pause()


if __name__ == "__main__":
    main()
