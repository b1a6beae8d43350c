"""Fixtures and options of the whole suite."""

import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("problems", "reference")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="run only the tests of this device; those that name none count as cpu",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the repeated runs for each CPU kernel")
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda was given, but PyTorch sees no GPU")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_collection_modifyitems(config, items):
    def device_of(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return chosen.get("cuda", chosen.get("device", "cpu"))

    if wanted := config.getoption("--device"):
        config.hook.pytest_deselected(items=[i for i in items if device_of(i) != wanted])
        items[:] = [i for i in items if device_of(i) == wanted]


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Runs the test on the CPU, and again on the GPU if there is one. ROCm is also "cuda"."""
    return request.param


@pytest.fixture(scope="session", params=["cuda"])
def cuda(request):
    """The device of a test that only makes sense on a GPU."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def peer_lists():
    """The shapes that Composable Kernel and AITER test, by the name of their list."""
    entries = json.loads((Path(__file__).parent / "data" / "peer_cases.json").read_text())
    return {entry["name"]: entry for entry in entries}
