"""Whether a device computes in bf16 itself. Torch imitates it elsewhere, many times more slowly than fp32."""

from contextlib import suppress
from pathlib import Path

import torch


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    with suppress(OSError):
        # oneDNN alone also says yes to plain AVX-512. The flags are avx512_bf16, amx_bf16, or bf16 on Arm.
        return "bf16" in Path("/proc/cpuinfo").read_text() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return False
