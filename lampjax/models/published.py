"""Models and their weights, from checkpoints in the format of the transformers library.

`source` is a folder or a Hugging Face name, whose `revision` is a branch, tag or commit. Weights
are converted to `dtype`. A config option that lampjax does not know is an error, unless it is named
in `ignore_options`.
"""

import functools
import os
from collections.abc import Collection
from typing import Any

import numpy as np
import numpy.typing as npt

from lampjax.models.config import Config
from lampjax.models.decoder import GPT2
from lampjax.models.encoder import BERT
from lampjax.models.source import Source
from lampjax.models.vision import ConvNorm, ResNet
from lampjax.models.weights import Weights
from lampjax.params import Registry
from lampjax.params.module import walk

# Attention scores are always computed in float32, which is all that reorder_and_upcast_attn asks.
_GPT2_HARMLESS = """
    n_ctx predict_special_tokens reorder_and_upcast_attn summary_activation summary_first_dropout
    summary_proj_to_labels summary_type summary_use_proj
"""
# These describe heads that are not loaded, or are left over from the TensorFlow release.
_BERT_HARMLESS = """
    classifier_dropout pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers
    pooler_size_per_head sbert_ce_default_activation_function tie_word_embeddings
"""
_RESNET_HARMLESS = "out_features out_indices stage_names tie_word_embeddings"
_BERT_PRETRAINING_HEADS = (
    r"cls\.(predictions(\.decoder|\.transform\.dense|\.transform\.LayerNorm)?|seq_relationship)"
    r"\.(weight|bias)"
)


def gpt2(
    source: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    revision: str | None = None,
    ignore_options: Collection[str] = (),
) -> tuple[GPT2, Registry]:
    """A GPT-2 and its weights, from a folder or a hub name such as "distilbert/distilgpt2"."""
    files = Source(source, revision)
    config = Config(files, "gpt2")
    config.choice("scale_attn_weights", True)
    config.choice("scale_attn_by_inverse_layer_idx", False)
    config.choice("n_special", 0)
    config.choice("is_decoder", False, True)
    dim = config.size("n_embd", 768)
    model = GPT2(
        config.size("vocab_size", 50257),
        config.size("n_positions", 1024),
        dim,
        config.depth("n_layer", 12),
        config.size("n_head", 12),
        config.size("n_inner", 4 * dim),
        config.fraction("resid_pdrop", 0.1),
        embedding_dropout=config.fraction("embd_pdrop", 0.1),
        attention_dropout=config.fraction("attn_pdrop", 0.1),
        activation=config.activation("activation_function", "gelu_new"),
        eps=config.fraction("layer_norm_epsilon", 1e-5),
        tied=config.choice("tie_word_embeddings", True, False),
        init_std=config.fraction("initializer_range", 0.02),
    )
    config.finish(_GPT2_HARMLESS.split(), ignore_options)

    weights = Weights(files, "transformer.")
    table = "lm_head" if model.head is None and "lm_head.weight" in weights.arrays else "wte"
    twice = table == "lm_head" and "wte.weight" in weights.arrays
    if twice and not np.array_equal(weights.arrays["lm_head.weight"], weights.arrays["wte.weight"]):
        raise ValueError(
            f"{files.name}: lm_head.weight differs from wte.weight, but config.json ties them. "
            "Set tie_word_embeddings to false."
        )
    weights.route("tokens", table)
    weights.route("positions", "wpe")
    weights.route("norm", "ln_f")
    weights.route("head", "lm_head", np.transpose)
    for i in range(len(model.blocks)):
        for part, name in enumerate(["query", "key", "value"]):
            third = functools.partial(_third, part)
            weights.route(f"blocks.{i}.attn.{name}", f"h.{i}.attn.c_attn", third, third)
        weights.route(f"blocks.{i}.attn.out", f"h.{i}.attn.c_proj")
        weights.route(f"blocks.{i}.norm1", f"h.{i}.ln_1")
        weights.route(f"blocks.{i}.norm2", f"h.{i}.ln_2")
        weights.route(f"blocks.{i}.mlp.layers.0", f"h.{i}.mlp.c_fc")
        weights.route(f"blocks.{i}.mlp.layers.1", f"h.{i}.mlp.c_proj")
    # The causal mask and its fill value were once stored, and a tied table may be stored twice.
    spare = [r"h\.\d+\.attn\.(masked_)?bias", r"wte\.weight", *_task_heads(config)]
    return model, weights.registry(model, dtype, spare)


def bert(
    source: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    revision: str | None = None,
    ignore_options: Collection[str] = (),
) -> tuple[BERT, Registry]:
    """A BERT and its weights, from a folder or a hub name such as "google-bert/bert-base-uncased".

    It is the encoder and the pooler. Heads for pretraining or for a task are left out.
    """
    files = Source(source, revision)
    config = Config(files, "bert")
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    config.choice("directionality", "bidi")
    config.choice("pooler_type", "first_token_transform")
    build = functools.partial(
        BERT,
        config.size("vocab_size", 30522),
        config.size("max_position_embeddings", 512),
        config.size("hidden_size", 768),
        config.depth("num_hidden_layers", 12),
        config.size("num_attention_heads", 12),
        config.size("intermediate_size", 3072),
        config.fraction("hidden_dropout_prob", 0.1),
        attention_dropout=config.fraction("attention_probs_dropout_prob", 0.1),
        activation=config.activation("hidden_act", "gelu"),
        eps=config.fraction("layer_norm_eps", 1e-12),
        token_types=config.size("type_vocab_size", 2),
        init_std=config.fraction("initializer_range", 0.02),
    )
    config.finish(_BERT_HARMLESS.split(), ignore_options)

    weights = Weights(files, "bert.")
    model = build(pooler="pooler.dense.weight" in weights.arrays)
    weights.route("tokens", "embeddings.word_embeddings")
    weights.route("positions", "embeddings.position_embeddings")
    weights.route("token_types", "embeddings.token_type_embeddings")
    weights.route("norm", "embeddings.LayerNorm")
    weights.route("pooler", "pooler.dense", np.transpose)
    for i in range(len(model.blocks)):
        ours, theirs = f"blocks.{i}", f"encoder.layer.{i}"
        for name in ("query", "key", "value"):
            weights.route(f"{ours}.attn.{name}", f"{theirs}.attention.self.{name}", np.transpose)
        weights.route(f"{ours}.attn.out", f"{theirs}.attention.output.dense", np.transpose)
        weights.route(f"{ours}.norm1", f"{theirs}.attention.output.LayerNorm")
        weights.route(f"{ours}.mlp.layers.0", f"{theirs}.intermediate.dense", np.transpose)
        weights.route(f"{ours}.mlp.layers.1", f"{theirs}.output.dense", np.transpose)
        weights.route(f"{ours}.norm2", f"{theirs}.output.LayerNorm")
    # The positions 0, 1, 2, ... were once stored.
    spare = [r"embeddings\.position_ids", _BERT_PRETRAINING_HEADS, *_task_heads(config)]
    return model, weights.registry(model, dtype, spare)


def resnet(
    source: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    revision: str | None = None,
    ignore_options: Collection[str] = (),
) -> tuple[ResNet, Registry]:
    """A ResNet and its weights, from a folder or a hub name such as "microsoft/resnet-50"."""
    files = Source(source, revision)
    config = Config(files, "resnet")
    config.choice("hidden_act", "relu")
    model = ResNet(
        None if config.saved_as("ResNetModel", "ResNetBackbone") else config.labels(),
        config.depths("depths", [3, 4, 6, 3]),
        config.sizes("hidden_sizes", [256, 512, 1024, 2048]),
        bottleneck=config.choice("layer_type", "bottleneck", "basic") == "bottleneck",
        channels=config.size("num_channels", 3),
        stem=config.size("embedding_size", 64),
        downsample_first=config.choice("downsample_in_first_stage", False, True),
        stride_first=config.choice("downsample_in_bottleneck", False, True),
    )
    config.finish(_RESNET_HARMLESS.split(), ignore_options)

    weights = Weights(files, "resnet.")
    weights.route("head", "classifier.1", np.transpose)
    for ours in (path for path, layer in walk(model) if isinstance(layer, ConvNorm)):
        theirs = "embedder.embedder"
        if ours != "stem":
            _, stage, block, rest = ours.split(".", 3)
            theirs = f"encoder.stages.{stage}.layers.{block}.{rest.replace('layers', 'layer')}"
        weights.route(f"{ours}.conv", f"{theirs}.convolution", _channels_last)
        weights.route(f"{ours}.norm", f"{theirs}.normalization")
    # The count of batches matters only to a BatchNorm that has no momentum.
    return model, weights.registry(model, dtype, [r".*\.normalization\.num_batches_tracked"])


def _task_heads(config: Config) -> list[str]:
    """Patterns for the weights of a task's head, where the config says that there is one."""
    heads = {
        r"(classifier|score)": config.saved_as("Classification", "MultipleChoice"),
        r"qa_outputs": config.saved_as("QuestionAnswering"),
        r"multiple_choice_head\.summary": config.saved_as("DoubleHeads"),
    }
    return [rf"{head}\.(weight|bias)" for head, present in heads.items() if present]


def _third(part: int, fused: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return np.array_split(fused, 3, -1)[part]


def _channels_last(kernel: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel
