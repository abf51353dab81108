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
