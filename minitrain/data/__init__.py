"""From a token folder to batches: the corpus, its samples, their order, and the batch source."""

from minitrain.data.batch import Batch
from minitrain.data.corpus import Corpus
from minitrain.data.loader import BatchSource, Loader
from minitrain.data.stream import TrainingData

__all__ = ["Batch", "Corpus"]
