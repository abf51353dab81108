"""Stores what their own libraries compute from published checkpoints, and the token ids used.

Run it as `python -m tests.models.make_published`, with the packages that theirs.py needs, and timm.
"""

import timm
import torch
import transformers as hf
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer

from tests.models import theirs
from tests.models.test_published import BEAMS, FILE, NEW_TOKENS, PUBLISHED, made_up, sampled

TEXTS = [
    "translate English to German: The old town of Lisbon was rebuilt after the earthquake of 1755.",
    "The capital of France is",
]


def results(source, task):
    if source.startswith("timm/"):
        pixels = theirs.tensors(made_up(source))["pixel_values"]
        return {"output": timm.create_model(f"hf_hub:{source}", pretrained=True).eval()(pixels)}
    found = {}
    if not (given := made_up(source)):
        tokenizer = hf.AutoTokenizer.from_pretrained(source)
        texts = TEXTS[1:] if task == "generate" and "t5" not in source else TEXTS
        encoded = tokenizer(texts, padding=len(texts) > 1, return_tensors="np")
        found = given = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    if task == "embed":
        return found | {"output": theirs.embedded(SentenceTransformer(source), *given.values())}
    architecture = hf.AutoConfig.from_pretrained(source).architectures[0]
    model = getattr(hf, architecture).from_pretrained(source, dtype=torch.float32)
    if task == "generate":
        found = found | {"greedy": theirs.generated(model, given, NEW_TOKENS)}
        found["beams"] = theirs.generated(model, given, NEW_TOKENS, num_beams=BEAMS)
        if model.config.is_encoder_decoder:
            given = given | {"decoder_input_ids": found["greedy"]}
    return found | {"output": theirs.output(model, given)}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    stored = {}
    for source, task in PUBLISHED.items():
        found = results(source, task)
        found["output"] = sampled(found["output"].numpy())
        stored |= {f"{source} {name}": x.copy() for name, x in found.items()}
    save_file(stored, FILE)
