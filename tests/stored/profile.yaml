# A hardware profile, from `expbench calibrate`.
name: profile
device: cpu
device_name: Intel(R) Xeon(R) Processor @ 2.00GHz
threads: 1
is_calibrated: true
is_validated: true
memory_gib: 11.77
memory_gb_s: 6.498
tflops: {fp32: 0.04002, bf16: 0.01231, fp16: 0.0007444}
gpus_per_node: 2
host_memory_gb_s: 25.0
kernel_us: 0.0
memory_efficiency: 0.7036
operator_gb_s: {other: 12.99, clone: 14.12, sum: 11.65, mean: 8.908, gelu: 5.435, silu: 5.076, tanh: 6.234,
  exp: 7.026, sigmoid: 5.228, gelu_backward: 3.217, silu_backward: 4.324, _softmax: 3.88, _log_softmax: 3.282,
  _softmax_backward_data: 8.822, _log_softmax_backward_data: 6.11, native_layer_norm: 6.401, native_layer_norm_backward: 4.86,
  native_batch_norm: 1.273, native_batch_norm_backward: 3.131, bernoulli: 0.2112, _fused_adamw: 16.12}
cache_mib: 8.0
matmul_efficiency: 1.478
matmul_edge: 27.3
matmul_depth: 26.74
sustained_efficiency: 0.7036
tensorwise_efficiency: 0.99
rowwise_efficiency: 0.63
attention_efficiency: 1.398
attention_tile: 436.4
attention_softmax: 42.22
operator_us: 47.5
dispatch_us: 483.4
collective_us: 0.0
fsdp_us: 665.1
pipeline_us: 25.19
intra_node_efficiency: 0.75
intra_node_us: 1.0
inter_node_efficiency: 0.85
inter_node_us: 3.5
curves:
- op: all_reduce
  ranks: 2
  nodes: 1
  bytes: [1048, 16776, 131072, 524288, 2097152, 8388608, 33554432]
  time_us: [6046.0, 7314.0, 7862.0, 5665.0, 10370.0, 31880.0, 123300.0]
- op: all_gather
  ranks: 2
  nodes: 1
  bytes: [1048, 16776, 131072, 524288, 2097152, 8388608, 33554432]
  time_us: [3204.0, 3360.0, 5193.0, 3959.0, 8299.0, 18560.0, 64400.0]
- op: reduce_scatter
  ranks: 2
  nodes: 1
  bytes: [1048, 16776, 131072, 524288, 2097152, 8388608, 33554432]
  time_us: [8061.0, 5673.0, 4640.0, 5672.0, 10780.0, 40910.0, 148400.0]
- op: all_to_all
  ranks: 2
  nodes: 1
  bytes: [1048, 16776, 131072, 524288, 2097152, 8388608, 33554432]
  time_us: [4161.0, 4778.0, 5329.0, 3530.0, 8074.0, 13960.0, 52300.0]
- op: broadcast
  ranks: 2
  nodes: 1
  bytes: [1048, 16776, 131072, 524288, 2097152, 8388608, 33554432]
  time_us: [5327.0, 4664.0, 5135.0, 4047.0, 6439.0, 16200.0, 65110.0]
- op: send_recv
  ranks: 2
  nodes: 1
  bytes: [1048, 16776, 131072, 524288, 2097152, 8388608, 33554432]
  time_us: [3877.0, 5292.0, 3992.0, 3675.0, 8200.0, 18630.0, 85080.0]
intra_node_interference: 0.3791
inter_node_interference: 0.21
async_tp_overlap: 0.5
allocator_overhead: 0.0
context_gib: 0.5
communicator_gib: 0.0
