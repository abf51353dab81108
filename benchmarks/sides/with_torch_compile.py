"""PyTorch, with the model and the loss under `torch.compile`."""

import torch

from benchmarks.sides import with_torch
from benchmarks.sides.with_torch import VERSION as VERSION
from benchmarks.sides.with_torch import device as device
from benchmarks.sides.with_torch import device_peak_bytes as device_peak_bytes


class Training(with_torch.Training):
    def __init__(self, workload):
        super().__init__(workload)
        self.loss = torch.compile(self.loss)


class Adapting(with_torch.Adapting):
    def __init__(self, task):
        super().__init__(task)
        self.loss = torch.compile(self.loss)


class Decoding(with_torch.Decoding):
    """Given a static cache on a GPU, transformers compiles the step for a token by itself."""

    def __init__(self, task):
        import transformers

        super().__init__(task)
        # One cache serves every call, so that the CUDA graph that holds its addresses stays valid.
        self.cache = transformers.StaticCache(self.model.config, max_cache_len=task.room)

    def generate(self):
        self.cache.reset()
        return super().generate(past_key_values=self.cache)
