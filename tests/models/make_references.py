"""Writes the checkpoints that `gpt2`, `bert` and `resnet` are tried on, and what they compute.

It needs torch and transformers; the tests do not. Run it as `python make_references.py`.
"""

from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"

IDS = np.array([[5, 9, 2, 7, 1, 3], [8, 4, 6, 2, 0, 0]])
MASK = (IDS != 0).astype(np.int64)
TYPES = np.array([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0]])


def images(batch, size):
    """Smooth made-up images, the same on every machine."""
    n, y, x, c = np.indices((batch, size, size, 3))
    return (np.sin(0.11 * (n + 1) * y + c) * np.cos(0.07 * (c + 1) * x + n)).astype(np.float32)


def tiny():
    import torch
    import transformers as hf

    gpt2 = {"vocab_size": 23, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    gpt2 |= {"bos_token_id": None, "eos_token_id": None}
    untied = {"tie_word_embeddings": False, "n_inner": 12, "activation_function": "relu"}
    untied |= {"layer_norm_epsilon": 0.01, "n_layer": 1}
    bert = {"vocab_size": 23, "max_position_embeddings": 16, "hidden_size": 8}
    bert |= {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
    resnet = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1], "num_labels": 3}
    basic = {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_sizes": [4, 6]}
    models = {
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**gpt2)),
        "gpt2-untied": hf.GPT2LMHeadModel(hf.GPT2Config(**gpt2 | untied)),
        "bert": hf.BertForPreTraining(hf.BertConfig(**bert)),
        "resnet": hf.ResNetForImageClassification(hf.ResNetConfig(**resnet)),
        "resnet-basic": hf.ResNetForImageClassification(hf.ResNetConfig(**resnet | basic)),
        "resnet-v1": hf.ResNetModel(hf.ResNetConfig(**resnet, downsample_in_bottleneck=True)),
    }
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    ids, mask, types = map(torch.tensor, (IDS, MASK, TYPES))
    pixels = torch.tensor(images(2, 32)).permute(0, 3, 1, 2)
    results = {}
    for name, model in models.items():
        for key, x in model.eval().state_dict().items():
            if key.endswith("running_var"):
                x.uniform_(0.5, 2)
            elif x.is_floating_point():
                x.normal_(1.0 if x.ndim == 1 and key.endswith("weight") else 0.0, 0.4)
        model.save_pretrained(DATA / name)
        (DATA / name / "generation_config.json").unlink(missing_ok=True)
        if name.startswith("gpt2"):
            results[name] = model(ids).logits
            results[f"{name}.greedy"] = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, do_sample=False
            )
        elif name == "bert":
            out = model.bert(ids, attention_mask=mask, token_type_ids=types)
            results[name], results["bert.pooled"] = out.last_hidden_state, out.pooler_output
            results["bert.plain"] = model.bert(ids).last_hidden_state
        else:
            out = model(pixels)
            results[name] = out.logits if "logits" in out else out.pooler_output.flatten(1)
    return results


if __name__ == "__main__":
    np.savez(DATA / "tiny.npz", **{name: x.numpy() for name, x in tiny().items()})
