import ctypes
import sys
from importlib.metadata import files

import pytest

from gpu_probe.sources import KERNELS, OPTIONS, source_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has NVRTC on Linux only")


@pytest.fixture(scope="module")
def nvrtc():
    paths = sorted(str(each.locate()) for each in files("nvidia-cuda-nvrtc") if ".so." in each.name)
    return [ctypes.CDLL(path) for path in paths][-1]  # its builtins sort first, and must be loaded first


def compiled(nvrtc, source, architecture):
    """The compiler's log and the machine code."""
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    options = [each.encode() for each in (*OPTIONS, "-ftz=true", f"-arch={architecture}")]  # as CuPy adds
    nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer

    return fetch("ProgramLog").value.decode(), fetch("CUBIN").raw


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_each_kernel_compiles_without_a_warning(nvrtc, kernel, architecture):
    log, cubin = compiled(nvrtc, source_of(kernel), architecture)
    assert log == ""
    assert cubin.startswith(b"\x7fELF")
    assert f".text.{kernel}\0".encode() in cubin
