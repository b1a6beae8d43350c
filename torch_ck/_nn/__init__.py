"""The quantized weight as a value, and the layers on it. Knows nothing of Transformers."""
