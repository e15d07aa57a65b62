model:
  name: llama
  builder: expbench.models.llama:build
  size: tiny
  sizes:
    tiny:
      args:
        vocab_size: 2048
        width: 128
        layers: 4
        heads: 8
        kv_heads: 4
        ffn_width: 384
        tied_head: false
      cpu:
        batch_size: 4
        seq_len: 64
      accelerator:
        batch_size: 8
        seq_len: 512
    1b:
      args:
        vocab_size: 128256
        width: 2048
        layers: 16
        heads: 32
        kv_heads: 8
        ffn_width: 8192
        tied_head: true
      cpu:
        batch_size: 1
        seq_len: 64
      accelerator:
        batch_size: 2
        seq_len: 2048
    8b:
      args:
        vocab_size: 128256
        width: 4096
        layers: 32
        heads: 32
        kv_heads: 8
        ffn_width: 14336
        tied_head: false
      cpu:
        batch_size: 1
        seq_len: 64
      accelerator:
        batch_size: 1
        seq_len: 2048
    70b:
      args:
        vocab_size: 128256
        width: 8192
        layers: 80
        heads: 64
        kv_heads: 8
        ffn_width: 28672
        tied_head: false
      cpu:
        batch_size: 1
        seq_len: 64
      accelerator:
        batch_size: 1
        seq_len: 2048
  factory: null
  args: {}
  has_tp_plan: true
  library: null
  pretrained: false
  checkout: null
  flops_per_sample: null
  has_cp_support: null
  lora:
    rank: null
    targets: []
    alpha: 8.0
    dropout: 0.0
parallelism:
  name: ddp
  data: ddp
  replicate: 1
  tp: 1
  pp: 1
  cp: 1
  ep: 1
  checkpointing: 0
  bucket_cap_mb: null
  bucket_views: false
  static_graph: false
  find_unused_parameters: false
  comm_hook: none
  powersgd_rank: 4
  comms: true
  wrap: blocks
  reshard_after_forward: true
  param_dtype: null
  reduce_dtype: null
  offload: false
  float8_all_gather: false
  sequence_parallel: false
  loss_parallel: false
  async_tp: false
  schedule: 1f1b
  stages_per_rank: null
  split: time
  split_points: []
compiler:
  name: eager
  backend: null
  mode: default
  scope: model
  dynamic: null
  fullgraph: false
  optimize_ddp: true
  activation_memory_budget: 1.0
profiler:
  name: trace
  trace: true
  shapes: false
  stacks: false
  memory: false
  nsys: false
  graph: false
  wait: 0
  warmup: 1
  steps: 1
  ranks: []
  max_ranks: 16
cluster:
  name: local
  threads_per_rank: null
  pin_cores: false
  keep_memory: false
  polite_threads: false
  start_method: auto
  startup_timeout_s: 1800.0
  step_timeout_s: 300.0
  peak_tflops: null
  share_gpus: false
  ranks_per_node: null
  gpus_per_node: 0
  interface: null
  setup: []
  python: null
  dry_run: false
  hosts: []
  hostfile: null
  project: auto
  export: []
  ssh_options: []
  mpirun_options: []
  allocation: auto
  wait: true
  max_jobs: 16
  partition: null
  account: null
  qos: null
  constraint: null
  job_name: expbench
  time_min: null
  mem_gb: null
  cpus_per_rank: null
  gpu_type: null
  exclusive: false
  sbatch_options: []
  srun_options: []
  instance_type: null
  image: null
  region: null
  key_name: null
  user: ubuntu
  subnet: null
  security_groups: []
  placement_group: auto
  spot: false
  efa: true
  private_addresses: false
  self_destruct_min: 240
  disk_gb: null
  capacity_reservation: null
  instance_profile: null
train:
  batch_size: null
  global_batch_size: null
  seq_len: null
  microbatches: null
  loss_chunks: 1
  steps: 4
  duration_s: 3.0
  warmup: 2
  mode: full
  precision: fp32
  master_weights: false
  float8_recipe: tensorwise
  sync: null
  tf32: false
  cudnn_tf32: true
  cudnn_benchmark: null
  attention: auto
  channels_last: false
  optimizer: adamw
  fused_optimizer: false
  manual_gc: false
  lr: 0.0001
  clip_norm: null
  allreduce_input: false
  seed: 0
  log_every: null
task: train
data:
  workers: 0
  prefetch: 2
  pin_memory: false
  synthetic: false
script:
  path: null
  command:
  - python
  - train.py
  - --width
  - '64'
  - --layers
  - '2'
  - --length
  - '16'
  args: []
  flags: {}
  flag_style: space
  torchrun: true
  patience_s: 5.0
  writable: []
  changes: []
  samples_per_step: null
  samples_per_rank: null
  tokens_per_sample: null
collectives:
  ops:
  - all_reduce
  - all_gather
  - reduce_scatter
  - all_to_all
  - broadcast
  - send_recv
  sizes_mb:
  - 0.0009765625
  - 0.015625
  - 0.25
  - 1
  - 4
  - 16
  - 64
  check_nodes: false
wandb:
  project: null
  entity: null
  mode: null
world_size: auto
device: auto
repeats: 2
margin_pct: 5.0
budget_s: null
stock: true
revision: null
verify: false
verbose: false
env: {}
hardware: {}
predict:
  tokens: null
  price_per_gpu_hour: null
  anchor: null
  fixes_s: 60.0
tune:
  memory_gib: null
watch:
  trace_steps: 3
  trace_time_pct: 1.0
  trace_disk_mb: 500.0
  hang_s: null
