"""The device records, and which names they stand for."""

import pytest

import expbench
from expbench.config.profiles import gpu_like, gpu_named
from expbench.hardware.devices import DEVICES, find_device, is_same_device, peak_tflops

# As NVIDIA's and AMD's drivers print them. No two are the same device.
KNOWN = [
    "Tesla V100-SXM2-32GB",
    *(f"NVIDIA A100{x}" for x in ("-SXM4-40GB", "-SXM4-80GB", "-PCIE-40GB", " 80GB PCIe")),
    *(f"NVIDIA A800{x}" for x in ("-SXM4-40GB", "-SXM4-80GB", " 80GB PCIe")),
    *(f"NVIDIA H100 {x}" for x in ("80GB HBM3", "PCIe", "NVL")),
    *(f"NVIDIA {x}" for x in ("H800", "H20", "H200", "H200 NVL", "GH200 144G HBM3e")),
    *(f"NVIDIA {x}" for x in ("B200", "B300 SXM6 AC", "GB200", "GB300", "L40S", "L4", "A10G")),
    *(f"NVIDIA GeForce RTX {x}090" for x in "345"),
    *(f"AMD Instinct MI{x}X" for x in (250, 300, 325, 355)),
]
VARIANTS = [
    *(f"NVIDIA GeForce RTX {x}" for x in ("3090 Ti", "4090 D", "4090 Laptop GPU", "5090 D v2")),
    *(f"NVIDIA {x}" for x in ("H20-3e", "H20-48C", "H800 NVL", "A800 40GB Active", "H200-35C")),
    "NVIDIA GH200 480GB MIG 1g.12gb",
]


def test_each_name_has_a_record_of_its_own_and_a_variant_has_none():
    assert sorted(DEVICES.index(find_device(name)) for name in KNOWN) == [*range(len(DEVICES))]
    assert not any(map(find_device, VARIANTS))
    for wanted in KNOWN:
        assert [name for name in KNOWN + VARIANTS if is_same_device(wanted, name)] == [wanted]


@pytest.mark.parametrize(
    ("wanted", "reported", "is_same"),
    [
        ("H200", "NVIDIA H200", True),
        ("H200", "NVIDIA H200 NVL", False),
        ("H200", "NVIDIA GH200 480GB", False),
        ("B200", "NVIDIA GB200", False),
        ("MI300X", "AMD Instinct MI300X OAM", True),
        ("NVIDIA A100-SXM4-40GB", "A100-SXM4-40GB", True),
        ("A100", "NVIDIA A100-SXM4-80GB", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("NVIDIA GeForce RTX 4080", "NVIDIA GeForce RTX 4080 SUPER", False),
        ("Intel(R) Xeon(R) CPU", "Intel(R) Xeon(R) CPU", True),
        (None, "NVIDIA L4", True),
    ],
)
def test_a_profile_may_name_its_device_more_briefly(wanted, reported, is_same):
    assert is_same_device(wanted, reported) == is_same


@pytest.mark.parametrize(
    ("model", "cuda_cores", "boost_ghz"),
    [(3090, 10496, 1.695), (4090, 16384, 2.52), (5090, 21760, 2.407)],
)
def test_a_geforces_peaks_follow_from_its_cores_and_clock(model, cuda_cores, boost_ghz):
    fp32 = 2 * cuda_cores * boost_ghz / 1e3
    # Tensor cores that accumulate in fp32, as torch has them do.
    expected = {"fp32": fp32, "tf32": fp32, "bf16": 2 * fp32, "fp16": 2 * fp32}
    expected |= {"float8": 4 * fp32} if model > 3090 else {}
    found = find_device(f"NVIDIA GeForce RTX {model}").tflops
    assert found == pytest.approx(expected, rel=0.002)


def test_the_800s_lose_only_nvlink_and_say_that_they_were_not_validated():
    job = "train.precision=bf16 model.size=1b model.args.layers=1 parallelism=tp world_size=2"
    h100, h800, a100, a800 = expbench.predict(f"{job} hardware=h100,h800,a100_80gb,a800")
    for full, reduced in ((h100, h800), (a100, a800)):
        assert reduced.breakdown_ms["matmul"] == pytest.approx(full.breakdown_ms["matmul"])
        assert reduced.breakdown_ms["communication"] > full.breakdown_ms["communication"]
        assert "has checked its profile" in reduced.warnings[-1] and not full.warnings


def test_a_gpu_gets_its_own_profile_or_peaks_and_not_a_namesakes():
    types = "h20", "h200", "a100", "A100-40GB", "rtx_4090"
    assert [gpu_named(x).name for x in types] == [
        "h20",
        "h200",
        "a100_80gb",
        "a100_40gb",
        "rtx4090",
    ]
    assert "largest" in gpu_named("a10").name and "largest" in gpu_named(None).name
    assert gpu_like("NVIDIA H200 NVL", 1).tflops["bf16"] == 835
    assert gpu_like("NVIDIA H20", 1).tflops["bf16"] == peak_tflops("NVIDIA H20", "bf16") == 148
