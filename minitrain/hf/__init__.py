"""Hugging Face folders: finding them, loading their weights, and writing them."""
