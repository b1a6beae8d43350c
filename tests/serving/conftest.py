"""These tests run the real vLLM. `.ci/vllm` makes an environment for them."""

import os
from importlib.util import find_spec
from pathlib import Path

import torch

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ |= {
        "VLLM_USE_TORCH_CK": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        # Nothing leaves the machine.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if not torch.cuda.is_available():
        # The last two keep Triton enabled, which vLLM's sampler needs.
        os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
