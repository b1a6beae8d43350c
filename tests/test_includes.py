"""Each folder of csrc includes only the folders beneath it. import-linter does this for Python."""

import re
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[1] / "csrc"
KERNELS = ("core", "gpu/platform")
# What each folder may include besides itself. The longest name that fits a file decides.
MAY_INCLUDE = {
    "core": (),
    "cpu": ("core",),
    "gpu/platform": ("core",),
    "gpu/quantize": KERNELS,
    "gpu/mhc": KERNELS,
    "gpu/tile": (*KERNELS, "gpu/quantize"),
    "gpu/hopper": (*KERNELS, "gpu/hopper/fp8", "gpu/hopper/mixed", "gpu/hopper/skinny"),
    "gpu/hopper/fp8": (*KERNELS, "gpu/hopper"),
    "gpu/hopper/mixed": (*KERNELS, "gpu/hopper"),
    "gpu/hopper/skinny": (*KERNELS, "gpu/hopper"),
    "gpu/moe": (*KERNELS, "gpu/quantize", "gpu/tile", "gpu/hopper"),
}
MAY_INCLUDE["gpu"] = tuple(name for name in MAY_INCLUDE if name != "cpu")
MAY_INCLUDE["ops"] = ("core", "cpu", "gpu")


def folder_of(path):
    return max((name for name in MAY_INCLUDE if path.startswith(f"{name}/")), key=len)


def wrong_includes(path, text):
    own = folder_of(path)
    ours = re.findall(r'#include "(.*)"', text)
    wrong = [name for name in ours if folder_of(name) not in (own, *MAY_INCLUDE[own])]
    return wrong + ([] if own == "ops" else re.findall(r"#include <((?:torch|ATen|c10)/.*)>", text))


def test_includes_point_downwards():
    sources = [path for path in CSRC.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    assert sources
    names = {str(path.relative_to(CSRC)): path.read_text() for path in sources}
    assert not {name: wrong for name in names if (wrong := wrong_includes(name, names[name]))}


@pytest.mark.parametrize("line", ['#include "gpu/tile/plan.h"', "#include <torch/library.h>"])
def test_an_upward_include_is_found(line):
    assert wrong_includes("gpu/platform/words.h", line)
