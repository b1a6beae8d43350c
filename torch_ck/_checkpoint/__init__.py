"""Reading and writing Hugging Face checkpoints. Needs the `models` extra."""
