# NVIDIA B200, in a DGX B200.
# From nvidia.com/en-us/data-center/hgx, and /dgx-b200 for the network.
name: b200
device_name: B200
memory_gib: 178.4  # what torch can use
memory_gb_s: 8000
tflops: {fp32: 75, tf32: 1125, bf16: 2250, fp16: 2250, float8: 4500}
power_w: 1000
gpus_per_node: 8
intra_node_gb_s: 900
inter_node_gbit_s: 3200
host_link_gb_s: 64

# Fitted by benchmarks/prediction_fit.py.
sustained_efficiency: 0.83
attention_efficiency: 0.53
