model:
  name: toy
  builder: expbench.models.synthetic:toy
  size: tiny
  sizes:
    tiny:
      args:
        widths:
        - 10
        - 200
        - 200
        - 200
        - 20
        - 20
        - 5
      cpu:
        batch_size: 20
        seq_len: null
      accelerator:
        batch_size: 20
        seq_len: null
  factory: null
  args:
    widths:
    - 10
    - 200
    - 200
    - 200
    - 20
    - 20
    - 5
  has_tp_plan: false
  library: null
  pretrained: false
  checkout: null
  flops_per_sample: null
  has_cp_support: null
parallelism:
  name: ddp
  data: ddp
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
  cp: 1
  ep: 1
  offload: false
  float8_all_gather: false
  async_tp: false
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
  name: none
  trace: false
  shapes: false
  stacks: false
  memory: false
  nsys: false
  graph: false
  wait: 0
  warmup: 1
  steps: 3
  ranks: []
  max_ranks: 16
cluster:
  name: local
  threads_per_rank: 1
  pin_cores: true
  keep_memory: true
  polite_threads: true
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
  batch_size: 20
  global_batch_size: 40
  seq_len: null
  microbatches: 1
  steps: 3
  duration_s: 3.0
  warmup: 2
  mode: full
  precision: fp32
  sync: step
  tf32: false
  cudnn_tf32: null
  cudnn_benchmark: null
  attention: auto
  optimizer: adamw
  fused_optimizer: true
  manual_gc: true
  lr: 0.0001
  clip_norm: null
  allreduce_input: false
  seed: 0
  log_every: null
  float8_recipe: tensorwise
task: train
data:
  workers: 0
  prefetch: 2
  pin_memory: false
  synthetic: false
script:
  path: null
  args: []
  flags: {}
  torchrun: true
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
world_size: 2
device: cpu
repeats: 2
margin_pct: 5.0
budget_s: null
stock: false
revision: null
verify: false
verbose: false
env: {}
hardware: {}
predict:
  tokens: null
  price_per_gpu_hour: null
  anchor: null
tune:
  memory_gib: null
