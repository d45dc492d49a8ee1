"""The device, the precision, the worker count, and how many pixels fit in memory."""

import os
import re
import shutil
from dataclasses import dataclass

import torch

from dab_detr import DABDETR, DETECT_BATCH_SIZE, Config, InputError
from dab_tools.utils.distributed import WORLD_SIZE

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MAX_WORKERS = 8
LARGE_GPU_BYTES = 30e9
LARGE_GPU_INFERENCE_BATCH_SIZE = 16
MAX_CPU_PIXELS = 1.2e6  # in a micro-batch: about two of the paper's images
GPU_RESERVED_BYTES = 1e9  # for gradients and optimizer state
BYTES_PER_PIXEL = 1000  # of the paper's model in training; see docs/performance.md


@dataclass(frozen=True)
class DeviceConfig:
    device: str = "cpu"
    precision: str = "fp32"
    workers: int = 0
    micro_batch: int = 0  # if 0, it is derived from `estimate_max_pixels`

    @property
    def is_cuda(self) -> bool:
        return self.device != "cpu"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def device_type(self) -> str:
        return torch.device(self.device).type

    @property
    def inference_batch_size(self) -> int:
        is_large_gpu = self.is_cuda and torch.cuda.mem_get_info(self.device)[1] >= LARGE_GPU_BYTES
        default = LARGE_GPU_INFERENCE_BATCH_SIZE if is_large_gpu else DETECT_BATCH_SIZE
        return min(self.micro_batch or default, default)

    def set_current_device(self) -> None:
        """Select this GPU in the calling thread. A new thread would otherwise use cuda:0."""
        if self.is_cuda:
            torch.cuda.set_device(self.device)

    def prepare[M: DABDETR](self, model: M) -> M:
        """Move the model to the device, in the memory format with the fastest convolutions."""
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device_type, self.dtype if enabled else None, enabled)

    def estimate_max_pixels(self, config: Config) -> float:
        """Return how many padded pixels a training micro-batch can have in the free memory."""
        if not self.is_cuda:
            return MAX_CPU_PIXELS
        torch.cuda.empty_cache()  # what an earlier run in this process cached is free too
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        memory_doublings = [self.precision == "fp32", config.dc5, config.backbone == "resnet101"]
        return (free_bytes - GPU_RESERVED_BYTES) / (BYTES_PER_PIXEL * 2 ** sum(memory_doublings))


def enable_huge_pages() -> None:
    """Speed up CPU runs on Linux. PyTorch reads this variable at its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def configure_device(
    device: str = "auto", precision: str = "auto", workers: int = -1, micro_batch: int = 0
) -> DeviceConfig:
    """Resolve each automatic value for this computer, and initialize the device."""
    device = select_device(device)
    if device == "cpu":
        default_precision = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
        default_workers = 0
    else:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a new plan for each shape
        default_precision = (
            "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        )
        default_workers = min(max(count_available_cores() // WORLD_SIZE, 1), MAX_WORKERS)
    precision = default_precision if precision == "auto" else precision
    return DeviceConfig(device, precision, default_workers if workers < 0 else workers, micro_batch)


def count_available_cores() -> int:
    """Count the cores in this process's affinity mask, which a job scheduler may restrict."""
    if hasattr(os, "sched_getaffinity"):  # Linux
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def select_device(requested: str) -> str:
    if requested == "cpu":
        return "cpu"
    if not re.fullmatch(r"auto|cuda(:\d+)?", requested):
        raise InputError(f"`device` must be auto, cpu, cuda or cuda:N, got {requested}.")

    if not torch.cuda.is_available():
        is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if shutil.which("nvidia-smi") and not is_hidden:
            raise make_cuda_error("nvidia-smi was found, but torch.cuda.is_available() is False")
        if requested == "auto":
            return "cpu"

    device = f"cuda:{os.getenv('LOCAL_RANK', '0')}" if requested in ("auto", "cuda") else requested
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device not in [f"cuda:{index}" for index in range(gpu_count)]:
        raise InputError(f"`device` {requested} does not exist; PyTorch found {gpu_count} GPUs.")
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()  # a build can lack kernels for a visible GPU
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise InputError(f"{device} has no free memory; choose another `device`.") from error
        raise make_cuda_error(str(error).splitlines()[0]) from error
    return device


def make_cuda_error(cause: str) -> InputError:
    return InputError(
        f"PyTorch {torch.__version__} cannot use the GPU: {cause}. Pass --device cpu, or install a "
        "CUDA build, which needs a GPU from 2018 or later (T4, RTX 20) and driver 580 or later. "
        "On Windows: pip install --force-reinstall torch torchvision --index-url "
        "https://download.pytorch.org/whl/cu132"
    )
