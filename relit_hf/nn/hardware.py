"""Selection of the device, the precision and the allocator settings."""

import ctypes
import platform

import torch


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bfloat16(device: torch.device | None = None) -> bool:
    """Whether `device` has bfloat16 instructions. Emulating them is many times slower than float32."""
    if device.type == "cuda" if device else torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if (device.type != "cpu") if device else torch.accelerator.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # older versions of PyTorch
        return torch.cpu._is_avx512_bf16_supported()
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def configure_allocator() -> None:
    """Stop glibc from releasing each batch's memory to the system, which causes page faults in the next batch.

    This changes the whole process, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the names in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
