"""From a user's files to batches: sources, documents, tokens, the cache, samples, order."""

from minitrain.data.load import load_data, load_tokenizer
from minitrain.data.loader import Loader
from minitrain.data.samples import NO_LABEL, Batch
from minitrain.data.stream import TrainingData
from minitrain.data.tokenizer import Tokenizer

__all__ = [
    "NO_LABEL",
    "Batch",
    "Loader",
    "Tokenizer",
    "TrainingData",
    "load_data",
    "load_tokenizer",
]
