"""The run's settings: their schema, and how they are read and checked."""

from minitrain.config.load import from_settings, load_config, to_toml, with_settings
from minitrain.config.tables import METHODS, Config

__all__ = ["Config", "load_config", "with_settings"]
