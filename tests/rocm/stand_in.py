"""Makes a CPU-only PyTorch look like a ROCm one, over backend.cpp and the real HIP runtime.

    python stand_in.py BACKEND_LIBRARY MODULE [ARGUMENT ...]

then runs a module, as `python -m` would.
"""

import contextlib
import ctypes
import runpy
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from types import SimpleNamespace

# First, because PyTorch looks for its accelerator only once.
backend = ctypes.CDLL(sys.argv[1], mode=ctypes.RTLD_GLOBAL)

import torch  # noqa: E402


def hip(function, *arguments):
    status = getattr(backend, f"hip{function}")(*arguments)
    if status != 0:
        raise RuntimeError(f"hip{function} failed with error {status}")


def result_of(function, kind, *arguments):
    hip(function, byref(result := kind()), *arguments)
    return result


def current_device():
    return result_of("GetDevice", c_int).value


def index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None else index


@contextlib.contextmanager
def device(which):
    before = current_device()
    hip("SetDevice", index_of(which))
    try:
        yield
    finally:
        hip("SetDevice", before)


def synchronize(which=None):
    with device(which):
        hip("DeviceSynchronize")


def get_device_properties(which):
    fields = {
        "name": c_char_p(),
        "gcnArchName": c_char_p(),
        "multi_processor_count": c_int(),
        "total_memory": c_size_t(),
    }
    backend.describe(index_of(which), *map(byref, fields.values()))
    values = {name: field.value for name, field in fields.items()}
    return SimpleNamespace(**{k: v.decode() if type(v) is bytes else v for k, v in values.items()})


class Stream:
    def __init__(self):
        non_blocking = 1
        self.handle = result_of("StreamCreateWithFlags", c_void_p, non_blocking)

    def synchronize(self):
        hip("StreamSynchronize", self.handle)


streams = [c_void_p()]


@contextlib.contextmanager
def stream(which):
    streams.append(which.handle)
    backend.set_current_stream(streams[-1])
    try:
        yield
    finally:
        streams.pop()
        backend.set_current_stream(streams[-1])


class CUDAGraph:
    def capture_begin(self):
        strictest_mode = 0
        hip("StreamBeginCapture", streams[-1], strictest_mode)

    def capture_end(self):
        hip("StreamEndCapture", streams[-1], byref(captured := c_void_p()))
        self.executable = result_of("GraphInstantiate", c_void_p, captured, None, None, c_size_t())

    def replay(self):
        hip("GraphLaunch", self.executable, streams[-1])


@contextlib.contextmanager
def graph(into, **options):
    with stream(options.get("stream") or Stream()):
        into.capture_begin()
        yield
        into.capture_end()


def device_count():
    backend.hipGetDeviceCount(byref(count := c_int()))  # fails where there is none
    return count.value


if __name__ == "__main__":
    version = backend.hip_version()
    torch.version.hip = f"{version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"
    torch.cuda._lazy_init = lambda: None
    for part in (current_device, device, device_count, get_device_properties, synchronize):
        setattr(torch.cuda, part.__name__, part)
    for part in (CUDAGraph, Stream, graph, stream):
        setattr(torch.cuda, part.__name__, part)
    sys.argv = sys.argv[2:]
    sys.orig_argv = [sys.executable, "-m", *sys.argv]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
