"""Writes recurrent.json, PyTorch's results for test_recurrent.py. Only this script needs torch."""

import json
from pathlib import Path

CASES = {
    "lstm": ("LSTM", {"layers": 2, "bidirectional": True}, [2, 4, 1]),
    "gru": ("GRU", {"layers": 1, "bidirectional": True}, [4, 1, 3]),
    "tanh": ("RNN", {"layers": 2}, None),
    "relu": ("RNN", {"nonlinearity": "relu", "bias": False}, None),
}


def case(kind, options, lengths):
    import torch
    from torch.nn.utils import rnn

    torch.manual_seed(0)
    renamed = {"num_layers" if name == "layers" else name: v for name, v in options.items()}
    layer = getattr(torch.nn, kind)(3, 2, batch_first=True, **renamed)
    x = torch.randn(3, 4, 3, requires_grad=True)
    shape = (layer.num_layers * (1 + layer.bidirectional), 3, 2)
    starts = torch.randn(1 + (kind == "LSTM"), *shape, requires_grad=True)
    given = rnn.pack_padded_sequence(x, lengths, True, False) if lengths else x
    outputs, ends = layer(given, tuple(starts) if kind == "LSTM" else starts[0])
    outputs = rnn.pad_packed_sequence(outputs, True)[0] if lengths else outputs
    ends = torch.stack(ends if kind == "LSTM" else [ends])
    ((outputs + 1).sin().sum() + ends.square().sum()).backward()
    inputs = {"x": x, "starts": starts, **dict(layer.named_parameters())}

    def listed(tensor):
        return tensor.detach().double().numpy().round(7).tolist()

    return {
        "kind": kind,
        "options": options,
        "lengths": lengths,
        "inputs": {name: listed(value) for name, value in inputs.items()},
        "grads": {name: listed(value.grad) for name, value in inputs.items()},
        "outputs": listed(outputs),
        "ends": listed(ends),
    }


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(case(*spec))}' for name, spec in CASES.items()]
    Path(__file__).with_name("recurrent.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
