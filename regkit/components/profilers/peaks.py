"""The peak speeds that MFU is measured against."""

import re

# Dense 16-bit TFLOP/s: half of what NVIDIA gives with sparsity. The first pattern that fits holds.
_PEAKS = {
    r"\bMIG\b": None,
    r"\bB200\b": 2250.0,
    r"\bH[12]00 NVL\b": 835.0,
    r"\bH100 PCIe\b": 756.0,
    r"\bH[12]00\b": 989.0,
    r"\bA100\b": 312.0,
    r"\bL40S\b": 362.0,
}


def known_peak(device_name: str, precision: str) -> float | None:
    if precision not in ("bf16", "fp16"):
        return None
    return next((peak for name, peak in _PEAKS.items() if re.search(name, device_name)), None)
