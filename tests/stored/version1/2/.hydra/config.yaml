model:
  name: tied
  builder: expbench.models.synthetic:tied
  size: full
  sizes:
    tiny:
      args:
        width: 10
      cpu:
        batch_size: 8
        seq_len: null
      accelerator:
        batch_size: 8
        seq_len: null
    full:
      args:
        width: 10
      cpu:
        batch_size: 8
        seq_len: null
      accelerator:
        batch_size: 8
        seq_len: null
  factory: null
  args: {}
  has_tp_plan: false
  library: null
  pretrained: false
  checkout: null
parallelism:
  name: fsdp
  data: fsdp
  replicate: 1
  tp: 1
  pp: 1
  checkpointing: 0
  bucket_cap_mb: 25.0
  bucket_views: true
  static_graph: false
  find_unused_parameters: false
  comm_hook: none
  powersgd_rank: 4
  comms: true
  wrap: blocks
  reshard_after_forward: true
  param_dtype: null
  reduce_dtype: null
  sequence_parallel: false
  loss_parallel: false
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
profiler:
  name: memory
  trace: true
  shapes: false
  stacks: false
  memory: true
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
  pin_cores: true
  keep_memory: true
  start_method: auto
  startup_timeout_s: 1800.0
  step_timeout_s: 300.0
  peak_tflops: null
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
train:
  batch_size: null
  global_batch_size: null
  seq_len: null
  microbatches: null
  steps: 5
  duration_s: 3.0
  warmup: 2
  mode: full
  precision: fp32
  tf32: false
  attention: auto
  optimizer: adamw
  fused_optimizer: true
  lr: 0.0001
  clip_norm: null
  allreduce_input: false
  seed: 0
  log_every: null
task: train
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
wandb:
  project: null
  entity: null
  mode: null
world_size: 1
device: auto
repeats: 3
verify: true
verbose: false
env: {}
