"""Models: plain PyTorch blocks, and a `ModelSpec` that tells the trainer about them."""

from minitrain.models import llama3
from minitrain.models.choose import build_model
from minitrain.models.config import DecoderConfig
from minitrain.models.converter import Converter
from minitrain.models.decoder import Decoder
from minitrain.models.passing import Passed
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles

__all__ = [
    "Converter",
    "Decoder",
    "DecoderConfig",
    "ModelSpec",
    "Passed",
    "Role",
    "build_model",
    "feed_forward_roles",
    "llama3",
]
