"""The vLLM plugin. vLLM calls `register` in each of its processes."""

import logging
import os
from importlib import import_module, metadata

SETTING = "VLLM_USE_TORCH_CK"
TESTED_VERSION = "0.35"


def register() -> None:
    """Does nothing unless the setting is on, or if it has been called before."""
    setting = os.environ.get(SETTING, "").strip().lower()
    if setting in ("", "0", "false"):
        return
    logger = logging.getLogger("vllm.torch_ck")  # vLLM prints only the loggers below its own
    if setting not in ("1", "true"):
        logger.warning("torch_ck stays off: %s is %r; expected 1 or 0", SETTING, setting)
        return
    try:
        import_module("torch_ck._vllm.configs").install(SETTING)
    except (ImportError, AttributeError) as error:
        logger.warning(
            "torch_ck stays off, and vLLM's own kernels run: it is written for vLLM %s, and "
            "vLLM %s differs: %s",
            TESTED_VERSION,
            metadata.version("vllm"),
            error,
        )
