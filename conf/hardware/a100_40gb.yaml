# NVIDIA A100 SXM4 40GB, in a DGX A100.
# From nvidia.com/en-us/data-center/a100, and the DGX A100 user guide for the network.
name: a100_40gb
device_name: A100-SXM4-40GB
memory_gib: 39.5  # what torch can use
memory_gb_s: 1555
tflops: {fp32: 19.5, tf32: 156, bf16: 312, fp16: 312}
power_w: 400
gpus_per_node: 8
intra_node_gb_s: 300
inter_node_gbit_s: 1600
host_link_gb_s: 32

# Fitted by benchmarks/prediction_fit.py, with the 80 GB model's products.
kernel_us: 7.2
matmul_efficiency: 0.809
matmul_edge: 17.5
matmul_depth: 69
intra_node_efficiency: 0.793
intra_node_us: 2.04
sustained_efficiency: 0.87
attention_efficiency: 0.44
