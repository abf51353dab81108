"""Published models: classes to train from scratch, and checkpoints to load and to hand back."""

from lampjax.models.families import (
    BERT,
    CLIP,
    GPT2,
    T5,
    CLIPText,
    CLIPVision,
    DINOv2,
    DistilBERT,
    Llama,
    ModernBERT,
    MPNet,
    ResNet,
    RoBERTa,
    SigLIP,
    SigLIPText,
    SigLIPVision,
    T5Encoder,
    ViT,
    Whisper,
)
from lampjax.models.generation import Completion, Decoder, EncoderDecoder, GenerationOptions
from lampjax.models.heads import Classifier
from lampjax.models.hub import options
from lampjax.models.hub.adapters import add_adapter, load_adapter, merge_adapter, save_adapter
from lampjax.models.hub.family import Architecture, Family, register
from lampjax.models.hub.loading import load
from lampjax.models.hub.saving import save
from lampjax.models.language import CausalModel
from lampjax.models.model import Model
from lampjax.models.quantizing import quantize
from lampjax.models.vocabulary import resize_vocabulary

__all__ = [
    "BERT",
    "CLIP",
    "GPT2",
    "T5",
    "Architecture",
    "CLIPText",
    "CLIPVision",
    "CausalModel",
    "Classifier",
    "Completion",
    "DINOv2",
    "Decoder",
    "DistilBERT",
    "EncoderDecoder",
    "Family",
    "GenerationOptions",
    "Llama",
    "MPNet",
    "Model",
    "ModernBERT",
    "ResNet",
    "RoBERTa",
    "SigLIP",
    "SigLIPText",
    "SigLIPVision",
    "T5Encoder",
    "ViT",
    "Whisper",
    "add_adapter",
    "load",
    "load_adapter",
    "merge_adapter",
    "options",
    "quantize",
    "register",
    "resize_vocabulary",
    "save",
    "save_adapter",
]
