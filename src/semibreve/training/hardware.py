"""Device selection and process-wide torch configuration."""

import ctypes
import gc
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from semibreve.core.devices import VISIBLE_DEVICES_VARIABLE, get_visible_gpus, reserve_gpu
from semibreve.core.errors import SemibreveError

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
CPUINFO_PATH = Path("/proc/cpuinfo")
# PyPI's torch is built with CUDA 13. The CUDA 12.6 build also has kernels for sm_50 to sm_70, such as the V100.
MIN_CUDA_13_CAPABILITY = (7, 5)
CUDA_12_INDEX_URL = "https://download.pytorch.org/whl/cu126"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    threads: int
    bf16: bool
    #: Whether steps are replayed as CUDA graphs, where a method allows it.
    use_cuda_graphs: bool = False

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"

    def synchronize(self) -> None:
        """Wait for this run's kernels. Those of interleaved runs are on other streams."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


@cache
def count_usable_cores() -> int:
    """Return torch's initial thread count, which respects CPU affinity, hyper-threading and OMP_NUM_THREADS."""
    return torch.get_num_threads()


def disable_malloc_trim() -> None:
    """Disable glibc malloc's mmap and heap trimming, or every step would page-fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def _get_cpu_name(capabilities: Mapping[str, Any]) -> str:
    """Include the family and model numbers: virtual machines report one name for CPUs of very different speeds."""
    name = capabilities.get("cpu_name") or platform.machine()
    cpuinfo = CPUINFO_PATH.read_text() if CPUINFO_PATH.exists() else ""
    match = re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)", cpuinfo, re.MULTILINE)
    return f"{name} (family {match[1]}, model {match[2]}) CPU" if match else f"{name} CPU"


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def verify_gpu(device_index: int) -> None:
    """Run a kernel on the GPU: `torch.cuda.is_available()` is also true when this torch build has none for it."""
    try:
        torch.ones(1, device=f"cuda:{device_index}").add(1).item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if "no kernel image" not in reason:
            raise SemibreveError(
                f"GPU {device_index} cannot run a kernel ({reason}). Fix: check it with nvidia-smi, or set device=cpu."
            ) from None
        major, minor = torch.cuda.get_device_capability(device_index)
        fix = "install a torch build for a newer CUDA version"
        if (major, minor) < MIN_CUDA_13_CAPABILITY:
            packages = f"torch=={torch.__version__.partition('+')[0]} torchaudio"
            fix = f"pip install --force-reinstall {packages} --index-url {CUDA_12_INDEX_URL}"
        raise SemibreveError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device_index)} "
            f"(sm_{major}{minor}). Fix: {fix}, or set device=cpu."
        ) from None


def _should_use_bf16(precision: str, device_name: str, *, is_supported: bool) -> bool:
    if precision == "bf16" and not is_supported:
        raise SemibreveError(f"precision=bf16 requires native bfloat16, which {device_name} lacks. Set precision=auto.")
    return is_supported and precision != "fp32"


def choose_hardware(device: str, precision: str, threads: int) -> Hardware:
    """Configure torch for training, and return the selected hardware.

    `device` is "auto", "cpu" or "cuda". `precision` "auto" selects bf16 where the device supports it natively,
    "bf16" requires it, and "fp32" never uses it. `threads` is capped at the usable core count.
    """
    use_gpu = device == "cuda" or (device == "auto" and bool(get_visible_gpus() or torch.cuda.is_available()))
    if use_gpu and not torch.cuda.is_available():
        request = (
            "device=cuda requires a GPU"
            if device == "cuda"
            else f"{VISIBLE_DEVICES_VARIABLE} or nvidia-smi lists a GPU"
        )
        raise SemibreveError(f"{request}, but torch can use none. See `semibreve doctor`, or set device=cpu.")
    threads = min(threads, count_usable_cores())
    torch.set_num_threads(threads)
    if use_gpu:
        verify_gpu(torch.cuda.current_device())
        torch.backends.cudnn.deterministic = True
        # TF32 would round away small perturbations of the dB inputs, which the fp32 first layer must preserve.
        torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
        name = torch.cuda.get_device_name()
        bf16 = _should_use_bf16(precision, name, is_supported=torch.cuda.is_bf16_supported(including_emulation=False))
        return Hardware(torch.device("cuda"), name, threads, bf16, use_cuda_graphs=True)
    disable_malloc_trim()
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    name = _get_cpu_name(capabilities)
    return Hardware(torch.device("cpu"), name, threads, _should_use_bf16(precision, name, is_supported=has_bf16))


@contextmanager
def select_gpu(device: str) -> Iterator[int | None]:
    """Reserve the least busy GPU and yield its index, or None if `device` is "cpu" or there is no GPU."""
    if device == "cpu" or not torch.cuda.is_available():
        yield None
        return
    with reserve_gpu() as gpu_index:
        # nvidia-smi can list GPUs that CUDA cannot use.
        yield gpu_index % torch.cuda.device_count()


@contextmanager
def isolate_torch_state(device: str, gpu_index: int | None = None) -> Iterator[None]:
    """Make `gpu_index` current, or else the GPU that `select_gpu` picks. Restore torch's global state afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if gpu_index is None:
            gpu_index = stack.enter_context(select_gpu(device))
        if gpu_index is not None:
            verify_gpu(gpu_index)
            stack.enter_context(torch.cuda.device(gpu_index))
        stack.enter_context(torch.random.fork_rng(devices=[] if gpu_index is None else [gpu_index]))
        stack.enter_context(torch.enable_grad())
        yield


def read_global_settings() -> list[object]:
    """Return the process-wide settings that can change a run's numbers, and that only a plugin would modify."""
    backends: Any = torch.backends
    return [
        os.getcwd(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
        backends.cuda.matmul.fp32_precision,
        backends.mkldnn.matmul.fp32_precision,
        backends.mkldnn.enabled,
        backends.cudnn.enabled,
        backends.cudnn.benchmark,
        # `torch.set_flush_denormal` has no getter.
        sys.float_info.min / 2 == 0,
    ]


def release_gpu_memory(gpu_index: int) -> bool:
    """Free the ended runs' memory. Return False if a CUDA error has made this process's GPU unusable."""
    try:
        gc.collect()
        torch.cuda.current_stream(gpu_index).synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
