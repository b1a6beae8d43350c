"""What older releases of torch_ck and of PyTorch need."""
