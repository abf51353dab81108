"""Tiny checkpoints of every family, head and option, and the inputs that they are tried on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

DATA = Path(__file__).parent / "data"
VOCABULARY = 23
TEXT = np.array([[5, 9, 2, 7, 11, 3, 20, 4, 13, 6, 8], [8, 4, 6, 2, 15, 19, 3, 1, 1, 1, 1]])
REAL = (TEXT != 1).astype(np.int64)
SEGMENTS = (np.arange(11) > 3) * REAL
TARGET = np.array([[0, 7, 3, 12, 5, 9, 4], [0, 2, 2, 18, 6, 11, 10]])
#: What `generate` is given, by the name of the stored result, as our options and as theirs.
SEARCHES = {
    "greedy": ({}, {}),
    "penalised": ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
    "beams": ({"beams": 3}, {"num_beams": 3}),
    "short beams": (
        {"beams": 4, "length_penalty": 0.3, "repetition_penalty": 1.3},
        {"num_beams": 4, "length_penalty": 0.3, "repetition_penalty": 1.3},
    ),
}
NEW_TOKENS = 9


class Case(NamedTuple):
    #: The class of transformers, the options of its config, and those of its generation.
    architecture: str
    options: dict
    generation: dict = {}


def waves(*shape):
    """Smooth made-up numbers, the same on every machine."""
    return np.sin(np.arange(np.prod(shape)) ** 1.3).reshape(shape).astype(np.float32)


def inputs(name):
    """The arguments of our call, in order, by the names that transformers has for them."""
    family, options = name.split("-")[0], CASES[name].options
    if family in ("vit", "dinov2", "resnet"):
        size = options["image_size"] if family == "vit" else (20, 13)
        return {"pixel_values": waves(2, *np.broadcast_to(size, 2), options.get("num_channels", 3))}
    if family in ("clip", "siglip"):
        images, texts = {"pixel_values": waves(3, 9, 9, 3)}, {"input_ids": TEXT}
        texts |= {"attention_mask": REAL} if family == "clip" else {}
        kind = name.split("-")[1]
        return {"match": images | texts, "text": texts}.get(kind, images)
    if family == "whisper":
        return {"input_features": waves(2, 12, 5), "decoder_input_ids": TARGET}
    if family == "t5" and name != "t5-encoder":
        return {"input_ids": TEXT, "decoder_input_ids": TARGET, "attention_mask": REAL}
    if name == "llama-dynamic":  # In transformers, its results depend on the padding.
        return {"input_ids": TEXT}
    segments = {"token_type_ids": SEGMENTS} if family == "bert" else {}
    return {"input_ids": TEXT, "attention_mask": REAL} | segments


def weighing(name, output_shape):
    """The weights of the sum whose gradient is stored. Padding has no result, so it gets none."""
    weights = waves(*output_shape)
    is_by_token = "attention_mask" in inputs(name) and output_shape[:-1] == TEXT.shape
    return weights * REAL[..., None].astype(np.float32) if is_by_token else weights


_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 3}
_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_GPT2 = _IDS | {"n_positions": 24, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 6}
_BERT = _IDS | _SIZES | {"intermediate_size": 6, "max_position_embeddings": 13}
_LLAMA = _BERT | {"max_position_embeddings": 24, "num_key_value_heads": 1}
_DISTIL = _IDS | {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 6}
_DISTIL |= {"max_position_embeddings": 11}
_T5 = {"vocab_size": VOCABULARY, "d_model": 8, "d_kv": 3, "d_ff": 6, "num_heads": 2}
_T5 |= {"num_layers": 1, "decoder_start_token_id": 0, "eos_token_id": 3}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 8}
_WHISPER = _IDS | {"d_model": 8, "num_mel_bins": 5, "decoder_start_token_id": 0}
_WHISPER |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 6}
_WHISPER |= {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 5}
_WHISPER |= {"max_source_positions": 6, "max_target_positions": 16, "begin_suppress_tokens": None}
_VIT = _SIZES | {"image_size": 8, "patch_size": 4, "intermediate_size": 6}
_DINO = _SIZES | {"image_size": 12, "patch_size": 3, "mlp_ratio": 1}
_MODERN = _BERT | {"local_attention": 4, "global_attn_every_n_layers": 2}
_CLIP_TEXT = _BERT | {"max_position_embeddings": 11, "projection_dim": 5}
_CLIP_IMAGE = _VIT | {"image_size": 9, "projection_dim": 5}
_TOWERS = {"text_config": _CLIP_TEXT, "vision_config": _CLIP_IMAGE}
_RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}
_LABELS = {"id2label": {0: "a", 1: "b", 2: "<ç>"}}
_UNTIED, _TIED = {"tie_word_embeddings": False}, {"tie_word_embeddings": True}
_TWO = {"num_hidden_layers": 2}


def _with_heads(family, name, options):
    return {
        f"{family}-features": Case(f"{name}Model", options),
        f"{family}-classify": Case(f"{name}ForSequenceClassification", options | _LABELS),
        f"{family}-tag": Case(f"{name}ForTokenClassification", options | _LABELS),
        f"{family}-answer": Case(f"{name}ForQuestionAnswering", options),
    }


def _rope(kind, length=24, **parameters):
    parameters |= {"rope_type": kind, "rope_theta": 50.0}
    options = {"rope_parameters": parameters, "max_position_embeddings": length, "head_dim": 8}
    return Case("LlamaForCausalLM", _LLAMA | options)


_GEMMA = _LLAMA | _TWO | {"head_dim": 6, "sliding_window": 3, "query_pre_attn_scalar": 5}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
_LONG_ROPE |= {"short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0]}
# The grouped products of PyTorch take only widths that are multiples of 4.
_EXPERTS = _LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 12}
_OLD = {"original_max_position_embeddings": 12}
CASES = {
    "gpt2-generate": Case("GPT2LMHeadModel", _GPT2 | {"n_layer": 2}, {"eos_token_id": [3, 7]}),
    **_with_heads("gpt2", "GPT2", _GPT2),
    "llama-generate": Case(
        "LlamaForCausalLM",
        _LLAMA | _TWO | {"num_attention_heads": 4, "num_key_value_heads": 2},
        {"suppress_tokens": [4, 20], "begin_suppress_tokens": [3, 9], "bad_words_ids": [[12]]},
    ),
    "llama-biases": Case(
        "LlamaForCausalLM",
        _LLAMA | _TIED | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    "llama-linear": _rope("linear", factor=3.0),
    "llama-dynamic": _rope("dynamic", 6, factor=2.0),
    "llama-llama3": _rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=1.5, **_OLD),
    "llama-yarn": _rope("yarn", factor=2.0, **_OLD),
    "llama-yarn-scales": _rope(
        "yarn", factor=2.0, mscale=2.0, mscale_all_dim=0.5, beta_fast=1.5, beta_slow=0.2, **_OLD
    ),
    **_with_heads("llama", "Llama", _LLAMA | {"rms_norm_eps": 0.01}),
    "mistral-window": Case("MistralForCausalLM", _LLAMA | {"sliding_window": 3, "head_dim": 6}),
    "mistral-classify": Case(
        "MistralForSequenceClassification", _LLAMA | {"sliding_window": None, "num_labels": 1}
    ),
    "mistral-answer": Case("MistralForQuestionAnswering", _LLAMA),
    "qwen2-windows": Case(
        "Qwen2ForCausalLM",
        _LLAMA | _TWO | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen2-tag": Case("Qwen2ForTokenClassification", _LLAMA),
    "qwen3-generate": Case("Qwen3ForCausalLM", _LLAMA | _TIED | {"head_dim": 6}),
    "qwen3-answer": Case(
        "Qwen3ForQuestionAnswering", _LLAMA | {"head_dim": 2, "attention_bias": True}
    ),
    "gemma2-generate": Case(
        "Gemma2ForCausalLM",
        _GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0} | _UNTIED,
    ),
    "gemma3-generate": Case(
        "Gemma3ForCausalLM",
        _GEMMA
        | {"layer_types": ["sliding_attention", "full_attention"]}
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
            }
        },
    ),
    "phi3-generate": Case(  # Its prompts pass the original length while it generates.
        "Phi3ForCausalLM",
        _LLAMA
        | _TWO
        | {"hidden_size": 16, "rope_parameters": _LONG_ROPE, "sliding_window": 9}
        | {"original_max_position_embeddings": 13, "eos_token_id": 0},
    ),
    "olmo2-generate": Case("Olmo2ForCausalLM", _LLAMA | {"attention_bias": True}),
    "granite-generate": Case(
        "GraniteForCausalLM",
        _LLAMA
        | {"embedding_multiplier": 3.0, "logits_scaling": 2.5}
        | {"residual_multiplier": 0.7, "attention_multiplier": 0.3},
    ),
    "smollm3-generate": Case(
        "SmolLM3ForCausalLM",
        _LLAMA
        | _TWO
        | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    ),
    "mixtral-generate": Case("MixtralForCausalLM", _EXPERTS | _TWO | {"head_dim": 4}),
    "qwen3_moe-generate": Case(
        "Qwen3MoeForCausalLM",
        _EXPERTS | _TWO | {"mlp_only_layers": [0], "moe_intermediate_size": 4},
    ),
    **_with_heads("bert", "Bert", _BERT),
    "bert-fill": Case("BertForMaskedLM", _BERT | _TWO | {"layer_norm_eps": 0.01}),
    "bert-untied": Case("BertForMaskedLM", _BERT | _UNTIED | {"hidden_act": "gelu_new"}),
    **_with_heads("roberta", "Roberta", _BERT),
    "roberta-fill": Case("RobertaForMaskedLM", _BERT | {"hidden_act": "relu"}),
    "xlm-untied": Case("XLMRobertaForMaskedLM", _BERT | _UNTIED | {"type_vocab_size": 1}),
    "xlm-classify": Case("XLMRobertaForSequenceClassification", _BERT),
    **_with_heads("distilbert", "DistilBert", _DISTIL),
    "distilbert-fill": Case("DistilBertForMaskedLM", _DISTIL | {"activation": "relu"}),
    "distilbert-untied": Case(
        "DistilBertForMaskedLM", _DISTIL | _UNTIED | {"sinusoidal_pos_embds": True}
    ),
    **_with_heads("mpnet", "MPNet", _BERT),
    "mpnet-fill": Case("MPNetForMaskedLM", _BERT | _TWO | {"relative_attention_num_buckets": 40}),
    **_with_heads("modernbert", "ModernBert", _MODERN),
    "modernbert-fill": Case("ModernBertForMaskedLM", _MODERN | _TWO),
    "modernbert-biases": Case(
        "ModernBertForSequenceClassification",
        _MODERN
        | dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
        | {"layer_types": ["sliding_attention"], "local_attention": 7, "local_rope_theta": 20.0}
        | {"classifier_pooling": "mean", "classifier_activation": "silu"},
    ),
    "clip-match": Case("CLIPModel", _TOWERS | {"projection_dim": 4}),
    "clip-classify": Case("CLIPForImageClassification", _TOWERS | _LABELS),
    "clip-text": Case("CLIPTextModelWithProjection", _CLIP_TEXT | {"eos_token_id": 2}),
    "clip-vision": Case("CLIPVisionModel", _CLIP_IMAGE | {"hidden_act": "gelu"}),
    "siglip-match": Case("SiglipModel", _TOWERS),
    "siglip-classify": Case("SiglipForImageClassification", _TOWERS | _LABELS),
    "siglip-text": Case("SiglipTextModel", _CLIP_TEXT | {"projection_size": 3}),
    "siglip-vision": Case("SiglipVisionModel", _CLIP_IMAGE | {"vision_use_head": False}),
    "t5-generate": Case(
        "T5ForConditionalGeneration", _T5 | {"num_layers": 3, "num_decoder_layers": 2}
    ),
    "t5-gated": Case(
        "T5ForConditionalGeneration",
        _T5 | _UNTIED | {"feed_forward_proj": "gated-gelu"},
        {"forced_bos_token_id": 14, "forced_eos_token_id": 3, "begin_suppress_tokens": [3, 5]},
    ),
    "t5-features": Case("T5Model", _T5 | {"feed_forward_proj": "gated-silu"}),
    "t5-encoder": Case("T5EncoderModel", _T5 | {"num_layers": 2}),
    "whisper-generate": Case(
        "WhisperForConditionalGeneration",
        _WHISPER,
        {
            "lang_to_id": {"<|en|>": 16, "<|fr|>": 17, "<|de|>": 18},
            "task_to_id": {"transcribe": 19, "translate": 20},
            "forced_decoder_ids": [[1, None], [2, 19]],
            "no_timestamps_token_id": 22,
            "suppress_tokens": [16, 17, 18, 19, 20, 22],
            "begin_suppress_tokens": [3],
        },
    ),
    "whisper-untied": Case(
        "WhisperForConditionalGeneration",
        _WHISPER | _UNTIED | {"scale_embedding": True, "activation_function": "relu"},
    ),
    "whisper-features": Case("WhisperModel", _WHISPER),
    "vit-classify": Case("ViTForImageClassification", _VIT | _TWO | _LABELS),
    "vit-features": Case(
        "ViTModel",
        _VIT | {"image_size": [8, 6], "patch_size": [4, 2], "qkv_bias": False, "num_channels": 1},
    ),
    "dinov2-classify": Case("Dinov2ForImageClassification", _DINO | {"drop_path_rate": 0.1}),
    "dinov2-features": Case("Dinov2Model", _DINO | {"use_swiglu_ffn": True, "qkv_bias": False}),
    "resnet-classify": Case("ResNetForImageClassification", _RESNET | _LABELS),
    "resnet-features": Case("ResNetModel", _RESNET | {"layer_type": "basic", "num_channels": 1}),
}
#: The families of the general decoder that generate only in the long tests.
DECODERS = [
    *("gemma2-generate", "mixtral-generate", "gemma3-generate", "phi3-generate"),
    *("olmo2-generate", "granite-generate", "smollm3-generate", "qwen3_moe-generate"),
]
#: The cases whose gradients are checked only in CI, since others of their families run always.
LONG = [
    *(
        f"{x}-{y}"
        for x in ("mpnet", "modernbert")
        for y in ("features", "classify", "tag", "answer")
    ),
    *(f"{x}-{y}" for x in ("clip", "siglip") for y in ("classify", "text", "vision")),
    *("modernbert-biases", "siglip-match"),
    *DECODERS[2:],
]
#: The cases whose generated tokens are stored.
GENERATING = [
    *("gpt2-generate", "llama-generate", "llama-dynamic", "qwen2-windows"),
    *("t5-generate", "t5-gated", "whisper-generate"),
    *DECODERS,
]
#: The options of PEFT's LoraConfig, by the case that is adapted.
ADAPTERS = {
    "llama-generate": {
        "task_type": "CAUSAL_LM",
        "target_modules": ["q_proj", "down_proj", "lm_head"],
        "use_rslora": True,
        "rank_pattern": {"layers.1.mlp.down_proj": 3},
        "alpha_pattern": {"q_proj": 7},
    },
    "phi3-generate": {"task_type": "CAUSAL_LM", "target_modules": "all-linear"},
    "mixtral-generate": {"task_type": "CAUSAL_LM", "target_modules": "all-linear"},
    "qwen3_moe-generate": {"target_modules": ["q_proj", "down_proj"]},
    "gpt2-generate": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True},
    "roberta-classify": {"task_type": "SEQ_CLS", "target_modules": ["value"], "bias": "lora_only"},
    "t5-gated": {"task_type": "SEQ_2_SEQ_LM", "target_modules": "all-linear"},
    "vit-classify": {"target_modules": ["q_proj", "fc2"], "modules_to_save": ["classifier"]},
}
_KEEP_TIED, _HEAD = {"ensure_weight_tying": True}, {"target_modules": ["q_proj", "lm_head"]}
#: More of them, each with its case. PEFT's gradients are stored beside its output.
TRAINED_ADAPTERS = {
    "tied-copy": ("llama-biases", {"modules_to_save": ["embed_tokens", "lm_head"]} | _KEEP_TIED),
    "untied-copy": ("llama-biases", {"modules_to_save": ["embed_tokens"]}),
    "tied-lora": ("llama-biases", _HEAD | _KEEP_TIED),
    "untied-lora": ("llama-biases", _HEAD),
    "tied-tokens": ("llama-biases", {"trainable_token_indices": [3, 1, 7]}),
    "tokens": ("llama-yarn", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [4, 2]}}),
    "dora": ("llama-biases", {"target_modules": ["embed_tokens", "up_proj"], "use_dora": True}),
}
#: The modules of sentence-transformers that follow "bert-features": pooling modes, then layers.
EMBEDDERS = {
    "every-mode": (["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"], []),
    "dense": (["cls"], ["Tanh", "Identity", "Normalize"]),
}
