"""The measurements of `torch-ck tune`."""
