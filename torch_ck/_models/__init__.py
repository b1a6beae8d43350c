"""Transformers models: swapping their layers, loading and saving."""
