# A node of eight. The network is assumed.
name: a800
device_name: NVIDIA A800-SXM4-80GB  # its specifications are in expbench/hardware/devices.py
gpus_per_node: 8
inter_node_gbit_s: 1600

# No run on it was fitted or checked: these are borrowed from a100_80gb.
is_validated: false
kernel_us: 7.2
matmul_efficiency: 0.809
matmul_edge: 17.5
matmul_depth: 69
intra_node_efficiency: 0.713
intra_node_us: 1.89
sustained_efficiency: 0.86
attention_efficiency: 0.45
