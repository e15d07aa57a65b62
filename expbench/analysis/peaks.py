"""A device's dense (no sparsity) peak TFLOP/s, the denominator of MFU, and its memory bandwidth.

The figures are the vendors' own, and each has its source beside it. NVIDIA's pages give tensor
figures with sparsity, which are halved here. Most are also in the TFLOPS table of Stas Bekman's
Machine Learning Engineering Open Book (github.com/stas00/ml-engineering).
"""

import re
from typing import NamedTuple


class _Peaks(NamedTuple):
    fp32: float | None
    tf32: float | None
    half: float  # fp16 and bf16 alike
    float8: float | None = None


# Patterns are strict: a variant (A10, a MIG slice) has a different peak and must not match.
_PEAKS = {
    # nvidia.com/en-us/data-center/v100
    r"Tesla V100-(SXM2|DGXS)-\d+GB": _Peaks(15.7, None, 125),
    # nvidia.com/en-us/data-center/a100
    r"NVIDIA A100[- ](SXM4-\d+GB|PCIE-\d+GB|\d+GB PCIe)": _Peaks(19.5, 156, 312),
    # nvidia.com/en-us/data-center/h100
    r"NVIDIA H100( 80GB HBM3| SXM\S*)": _Peaks(67, 494.5, 989, 1979),
    r"NVIDIA H100 PCIe": _Peaks(51, 378, 756, 1513),
    # nvidia.com/en-us/data-center/h100 and /h200, the NVL columns
    r"NVIDIA H[12]00 NVL": _Peaks(60, 417.5, 835, 1670),
    # nvidia.com/en-us/data-center/h200 and /grace-hopper-superchip
    r"NVIDIA (H200|GH200 .*GB?( HBM3e)?)": _Peaks(67, 494.5, 989, 1979),
    # nvidia.com/en-us/data-center/hgx, whose figures are for a board of eight
    r"NVIDIA B(200|300( SXM6( AC)?)?)": _Peaks(75, 1125, 2250, 4500),
    # nvidia.com/en-us/data-center/gb300-nvl72, per GPU
    r"NVIDIA GB[23]00": _Peaks(80, 1250, 2500, 5000),
    # nvidia.com/en-us/data-center/l40s
    r"NVIDIA L40S": _Peaks(91.6, 183, 362, 733),
    # nvidia.com/en-us/data-center/l4
    r"NVIDIA L4": _Peaks(30.3, 60, 121, 242),
    # NVIDIA's "A10G Tensor Core GPU" datasheet for AWS, which lists dense figures
    r"NVIDIA A10G": _Peaks(35, 35, 70),
    # amd.com/en/products/accelerators/instinct/mi200/mi250x.html: half of its matrix figures,
    # because each of a card's two dies is a device
    r"AMD Instinct MI250X": _Peaks(47.9, None, 191.5),
    # amd.com/en/products/accelerators/instinct/mi300/mi300x.html and mi325x.html
    r"AMD Instinct MI3(00|25)X( OAM| VF)?": _Peaks(163.4, 653.7, 1300, 2610),
    # amd.com/en/products/accelerators/instinct/mi350/mi355x.html
    r"AMD Instinct MI355X": _Peaks(157.3, None, 2500, 5000),
}
# In GB/s, from the same pages.
_BANDWIDTHS = {
    r"Tesla V100-(SXM2|DGXS)-\d+GB": 900,
    r"NVIDIA A100-(SXM4|PCIE)-40GB": 1555,
    r"NVIDIA A100-SXM4-80GB": 2039,
    r"NVIDIA A100 80GB PCIe": 1935,
    r"NVIDIA H100( 80GB HBM3| SXM\S*)": 3350,
    r"NVIDIA H100 PCIe": 2000,
    r"NVIDIA H100 NVL": 3900,
    r"NVIDIA H200( NVL)?": 4800,
    r"NVIDIA (B200|GB[23]00)": 8000,
    r"NVIDIA L40S": 864,
    r"NVIDIA L4": 300,
    r"NVIDIA A10G": 600,
    r"AMD Instinct MI250X": 1600,
    r"AMD Instinct MI300X( OAM| VF)?": 5300,
    r"AMD Instinct MI325X( OAM| VF)?": 6000,
    r"AMD Instinct MI355X": 8000,
}


def peak_gb_s(device: str) -> float | None:
    found = (
        x for pattern, x in _BANDWIDTHS.items() if re.fullmatch(pattern, device, re.IGNORECASE)
    )
    return next(found, None)


def peak_tflops(device: str, dtype: str) -> float | None:
    for pattern, peaks in _PEAKS.items():
        if re.fullmatch(pattern, device, re.IGNORECASE):
            by_dtype = {"fp32": peaks.fp32, "tf32": peaks.tf32, "float8": peaks.float8}
            return peaks.half if dtype in ("bf16", "fp16") else by_dtype.get(dtype)
    return None
