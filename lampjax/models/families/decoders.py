"""The families that use the class `Llama` with other config keys and tensor names."""

import dataclasses
from typing import Any

from lampjax.models.families import decoder_options as rows
from lampjax.models.families import rope
from lampjax.models.families.llama import FAMILY, all_architectures, architectures, in_blocks
from lampjax.models.hub import options
from lampjax.models.hub.family import Architecture, Family, Names, register


def _variant(
    model_type: str, block: Names | None = None, harmless: str = "", **fields: Any
) -> Family:
    """Registers a copy of the llama family with other `fields`, and other names in each `block`."""
    fields |= {"names": {**FAMILY.names, **in_blocks(block or {})}, "model_type": model_type}
    return register(dataclasses.replace(FAMILY, harmless=f"{FAMILY.harmless} {harmless}", **fields))


_variant(
    "mistral",
    options=[
        *rows.sizes(32000, 4096, 32, 32, 14336, key_heads=8),
        *rows.settings(),
        rope.rope(131072),
        rows.one_window(4096),
        *rows.NO_BIAS,
    ],
    architectures=all_architectures("Mistral", answers_under=None),
)
_variant(
    "qwen2",
    options=[
        *rows.sizes(151936, 4096, 32, 32, 22016, key_heads=32),
        *rows.settings(),
        rope.rope(32768),
        rows.WINDOWS_FROM_LAYER,
        options.always(bias=("query", "key", "value")),
        options.fixed("attention_bias", True, False),  # transformers does not read it.
        options.fixed("use_mrope", False),
    ],
    architectures=all_architectures("Qwen2"),
)
_variant(
    "qwen3",
    options=[
        *rows.sizes(151936, 4096, 32, 32, 22016, key_heads=32, head_dim=128),
        *rows.settings(),
        rope.rope(32768),
        rows.WINDOWS_FROM_LAYER,
        rows.BIAS,
        options.always(qk_norm=True),
    ],
    architectures=all_architectures("Qwen3"),
)

_OUTPUT_NORMS = {
    "output_norm1": "post_attention_layernorm",
    "output_norm2": "post_feedforward_layernorm",
}
_GEMMA_BLOCK = _OUTPUT_NORMS | {"norm2": "pre_feedforward_layernorm"}
_GEMMA = [
    *rows.settings(tied=True, pad_id=0, activation=("hidden_activation", "gelu_pytorch_tanh")),
    rows.BIAS,
    rows.QUERY_SCALAR,
    rows.SCALED_EMBEDDINGS,
    options.always(norms="both", zero_centered_norms=True),
    options.fixed("use_bidirectional_attention", False, None),
]
_variant(
    "gemma2",
    options=[
        *rows.sizes(256000, 2304, 26, 8, 9216, key_heads=4, head_dim=256),
        *_GEMMA,
        rope.rope(8192),
        rows.alternating_windows(2),
        rows.soft_cap("attn_logit_softcapping", "attention_cap", 50.0),
        rows.soft_cap("final_logit_softcapping", "logit_cap", 30.0),
    ],
    block=_GEMMA_BLOCK,
    architectures=architectures("Gemma2", "classify", "tag"),
    # transformers ignores hidden_act and sliding_window_size, which are older names of keys.
    harmless="cache_implementation hidden_act sliding_window_size",
)
_variant(
    "gemma3_text",
    options=[
        *rows.sizes(262208, 2304, 26, 8, 9216, key_heads=4, head_dim=256),
        *_GEMMA,
        rows.alternating_windows(6, "sliding_window_pattern"),
        rope.rope_by_kind(131072),
        rows.soft_cap("final_logit_softcapping", "logit_cap", None),
        options.fixed("attn_logit_softcapping", None),  # transformers does not apply it.
        options.always(qk_norm=True),
    ],
    block=_GEMMA_BLOCK,
    architectures=architectures("Gemma3Text", "classify")
    | {"generate": Architecture("Gemma3ForCausalLM", {"head": "lm_head"})},
    harmless="_sliding_window_pattern cache_implementation",
)
_variant(
    "phi3",
    options=[
        *rows.sizes(32064, 3072, 32, 32, 8192),
        *rows.settings(eps=1e-5, pad_id=32000, dropout_key="resid_pdrop"),
        rope.partial_rope(4096),
        rows.one_window(None),
        *rows.NO_BIAS,
        options.fixed("lm_head_bias", False),
        options.fixed("full_attn_mod", 1),
        options.fixed("interpolate_factor", 1),
    ],
    block={f"attn.{part}": "self_attn.qkv_proj" for part in ("query", "key", "value")}
    | {"mlp.gate": "mlp.gate_up_proj", "mlp.up": "mlp.gate_up_proj"},
    architectures=architectures("Phi3", "classify", "tag"),
    # auto_map names remote code for a model that transformers now includes. Neither implementation
    # applies embd_pdrop.
    harmless="auto_map embd_pdrop",
)
_variant(
    "olmo2",
    options=[
        *rows.sizes(50304, 4096, 32, 32, 11008),
        *rows.settings(eps=1e-5, pad_id=1),
        rope.rope(2048),
        rows.BIAS,
        options.always(norms="after", qk_norm="across heads"),
        options.fixed("clip_qkv", None),
    ],
    block=_OUTPUT_NORMS,
    architectures=architectures("Olmo2", "classify"),
)
_variant(
    "granite",
    options=[
        *rows.sizes(32000, 4096, 32, 32, 11008),
        *rows.settings(),
        rope.rope(2048),
        rows.BIAS,
        rows.MLP_BIAS,
        rows.ATTENTION_MULTIPLIER,
        rows.factor("embedding_multiplier", "embedding_scale"),
        rows.factor("residual_multiplier", "residual_scale"),
        rows.factor("logits_scaling", "logit_divisor"),
    ],
    architectures=architectures("Granite"),
)
_variant(
    "smollm3",
    options=[
        *rows.sizes(128256, 2048, 36, 16, 11008, key_heads=4),
        *rows.settings(tied=True, pad_id=128004),
        rope.rope_in_some_layers(32768, 2_000_000.0),
        rows.WINDOWS_WITHOUT_ROPE,
        rows.BIAS,
        rows.MLP_BIAS,
    ],
    architectures=all_architectures("SmolLM3"),
    harmless="max_window_layers",
)

#: The tensor names of transformers 5, which fuses all experts into one tensor and may also save
#: them fused. Published checkpoints have a separate tensor for each expert.
_JOINED_EXPERTS = {
    "mlp.router": "mlp.gate",
    "mlp.gates.weight": "mlp.experts.gate_up_proj",
    "mlp.ups.weight": "mlp.experts.gate_up_proj",
    "mlp.downs.weight": "mlp.experts.down_proj",
}
_variant(
    "mixtral",
    options=[
        *rows.sizes(32000, 4096, 32, 32, 14336, key_heads=8),
        *rows.settings(eps=1e-5),
        rope.rope(131072, 1_000_000.0),
        rows.one_window(None),
        *rows.NO_BIAS,
        *rows.experts("num_local_experts", 8, top_k=2),
        options.fraction("router_jitter_noise", "router_jitter", 0.0),
    ],
    block={
        "mlp.router": "block_sparse_moe.gate",
        "mlp.gates": "block_sparse_moe.experts.*.w1",
        "mlp.ups": "block_sparse_moe.experts.*.w3",
        "mlp.downs": "block_sparse_moe.experts.*.w2",
    },
    modules=in_blocks(_JOINED_EXPERTS),
    architectures=all_architectures("Mixtral", answers_under=None),
)
_variant(
    "qwen3_moe",
    options=[
        *rows.sizes(151936, 2048, 24, 32, 6144, key_heads=4),
        *rows.settings(),
        rope.rope(32768),
        rows.SWITCHED_WINDOW,
        rows.BIAS,
        *rows.experts("num_experts", 128, top_k=8),
        rows.DENSE_LAYERS,
        rows.EXPERT_HIDDEN,
        options.flag("norm_topk_prob", "normalize_top_k", False),
        options.always(qk_norm=True),
        options.fixed("use_qk_norm", True),
        options.fixed("qkv_bias", False),
        options.fixed("shared_expert_intermediate_size", 0),
    ],
    block={"mlp.router": "mlp.gate"}
    | {f"mlp.{part}s": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")},
    modules=in_blocks(_JOINED_EXPERTS),
    architectures=all_architectures("Qwen3Moe"),
    harmless="max_window_layers",
)
