# AMD Instinct MI300X, on a platform of eight.
# From amd.com/en/products/accelerators/instinct/mi300/mi300x.html. The network is assumed.
name: mi300x
device_name: MI300X
memory_gib: 192  # what torch can use
memory_gb_s: 5300
tflops: {fp32: 163.4, tf32: 653.7, bf16: 1300, fp16: 1300, float8: 2610}
power_w: 750
gpus_per_node: 8
intra_node_gb_s: 448  # seven links of 64, one to each other GPU
inter_node_gbit_s: 3200
host_link_gb_s: 64

# No measurement of it was fitted: its efficiencies are those of NVIDIA's GPUs.
is_validated: false
