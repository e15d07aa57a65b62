# NVIDIA H200 SXM, in a DGX H200.
# From nvidia.com/en-us/data-center/h200, and the DGX H100/H200 user guide for the network.
name: h200
device_name: H200
memory_gib: 139.8  # what torch can use
memory_gb_s: 4800
tflops: {fp32: 67, tf32: 494.5, bf16: 989, fp16: 989, float8: 1979}
power_w: 700
gpus_per_node: 8
intra_node_gb_s: 450
inter_node_gbit_s: 3200
host_link_gb_s: 64

# Fitted by benchmarks/prediction_fit.py, with the H100's products and links.
kernel_us: 3.1
matmul_efficiency: 0.791
matmul_edge: 0
matmul_depth: 31
intra_node_efficiency: 0.74
intra_node_us: 0.913
sustained_efficiency: 0.84
attention_efficiency: 0.31
