"""Writes the checkpoints of cases.py, and what their own libraries compute from them.

Run it as `python -m tests.models.make_cases`, with the packages that theirs.py needs.
"""

import copy
import shutil
import tempfile
import zlib

import peft
import torch
import transformers as hf
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models

from tests.models import theirs
from tests.models.cases import (
    ADAPTERS,
    CASES,
    DATA,
    EMBEDDERS,
    GENERATING,
    REAL,
    TEXT,
    TRAINED_ADAPTERS,
    inputs,
    weighing,
)


def randomize(named, gain=1.0):
    for name, x in named:
        if name.endswith("running_var"):
            x.data.uniform_(0.5, 2)
        elif x.is_floating_point():
            x.data.normal_(gain if x.ndim == 1 and name.endswith("weight") else 0.0, 0.5)


def built(name):
    architecture, options, generation = CASES[name]
    kind = getattr(hf, architecture)
    torch.manual_seed(zlib.crc32(name.encode()))
    model = kind(kind.config_class(**options)).eval()
    if name == "t5-gated":  # transformers 5 unties T5's table only when a checkpoint has two.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    randomize(model.state_dict().items(), 0.0 if "gemma" in name else 1.0)  # Gemma adds the 1.
    for option, value in generation.items():
        setattr(model.generation_config, option, value)
        model.generation_config._from_model_config = False
    return model


def gradients(model):
    """By the names in its files. The model is spent."""
    for x in model.parameters():
        x.data = torch.zeros_like(x) if x.grad is None else x.grad
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load_file(f"{folder}/model.safetensors")


def write_case(name):
    model, folder = built(name), DATA / "cases" / name
    model.save_pretrained(folder)
    out = theirs.output(model, inputs(name))
    (out * torch.tensor(weighing(name, out.shape))).sum().backward()
    found = {"output": out.detach().contiguous().numpy()}
    if name == "mixtral-generate":
        routed = model(**theirs.tensors(inputs(name)), output_router_logits=True)
        found["balancing loss"] = routed.aux_loss.detach().numpy()
    found |= theirs.searched(model, name) if name in GENERATING else {}
    found |= {f"gradient of {key}": x for key, x in gradients(model).items()}
    save_file(found, folder / "expected.safetensors")


def write_adapter(name):
    config = peft.LoraConfig(r=2, lora_alpha=5, **ADAPTERS[name])
    model, folder = peft.get_peft_model(built(name), config).eval(), DATA / "adapters" / name
    randomize((key, x) for key, x in model.named_parameters() if x.requires_grad)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    output = theirs.output(model, inputs(name)).detach().numpy()
    save_file({"output": output}, folder / "expected.safetensors")


def write_trained_adapter(name):
    (case, options), folder = TRAINED_ADAPTERS[name], DATA / "adapters" / name
    config = peft.LoraConfig(r=2, lora_alpha=5, **{"target_modules": ["q_proj"], **options})
    model = peft.get_peft_model(built(case), copy.deepcopy(config)).eval()
    trained = [(key, x) for key, x in model.named_parameters() if x.requires_grad]
    randomize(trained)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    out = theirs.output(model, inputs(case))
    (out * torch.tensor(weighing(case, out.shape))).sum().backward()
    for _, x in trained:
        x.data.zero_()
    for _, x in trained:  # In place, so that tied entries, which share memory, get the sum.
        x.data += x.grad
    gradients_by_name = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    found = {"output": out} | {f"gradient of {key}": x for key, x in gradients_by_name.items()}
    arrays = {key: x.detach().contiguous().numpy() for key, x in found.items()}
    save_file(arrays, folder / "expected.safetensors")


def with_tokenizer(folder):
    """sentence-transformers opens no model without one."""
    words = models.WordLevel({str(i): i for i in range(23)}, "0")
    hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="1").save_pretrained(
        folder
    )
    return str(folder)


def write_embedder(name):
    (modes, layers), folder = EMBEDDERS[name], DATA / "embedders" / name
    with tempfile.TemporaryDirectory() as base:
        built("bert-features").save_pretrained(base)
        stages = [modules.Transformer(with_tokenizer(base)), modules.Pooling(8, modes)]
    for i, kind in enumerate(layers):
        dense = kind != "Normalize" and modules.Dense(8, 8, i == 0, getattr(torch.nn, kind)())
        stages.append(dense or modules.Normalize())
    model = SentenceTransformer(modules=stages)
    model.save(str(folder), create_model_card=False)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    output = theirs.embedded(model, TEXT, REAL).detach().numpy()
    save_file({"output": output}, folder / "expected.safetensors")


if __name__ == "__main__":
    for kind, names, write in (
        ("cases", CASES, write_case),
        ("adapters", ADAPTERS, write_adapter),
        ("embedders", EMBEDDERS, write_embedder),
    ):
        shutil.rmtree(DATA / kind, ignore_errors=True)
        for name in names:
            write(name)
    for name in TRAINED_ADAPTERS:
        write_trained_adapter(name)
