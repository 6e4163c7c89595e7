"""Checkpoints: what is saved, how it is kept safe on disk, and how it comes back."""

from minitrain.checkpoint.manifest import Manifest, SavedProgress
from minitrain.checkpoint.resume import ResumePoint
from minitrain.checkpoint.state import LiveState
