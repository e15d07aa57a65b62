hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: auto
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra_plugins.expbench_launcher.ExpbenchLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: expbench
    header: ''
    footer: ''
    template: "expbench benchmarks and profiles distributed PyTorch training.\n\n\
      Usage\n  expbench [KEY=${oc.env:KEY} ...]            one job\n  expbench -m\
      \ [KEY=${oc.env:KEY_2},B,C ...]         a sweep over every combination\n  expbench\
      \ ab A B [KEY=${oc.env:KEY} ...]     is set-up B faster than A? --fail-slower\
      \ 5 is a gate for CI\n  expbench tune [KEY=${oc.env:KEY_2},B ...]         search\
      \ for the fastest set-up within budget_s\n  expbench export DIR --output FILE\
      \   a job as a plain PyTorch script for torchrun\n  expbench predict [-m] [KEY=${oc.env:KEY}]\
      \   time, memory and cost on hardware=NAME, with no launch\n  expbench calibrate\
      \ --output FILE    measure a cluster into a profile for predict\n  expbench\
      \ doctor [KEY=${oc.env:KEY} ...]     check a cluster before spending time on\
      \ it\n  expbench analyze PATH               explain why a step is slow, from\
      \ a run's traces or your own\n  expbench report DIR                 rebuild\
      \ the table, summary.csv and report.html\n  expbench compare A B           \
      \     the same question, for two runs or sweeps that have finished\n  expbench\
      \ status|resume|cancel DIR   manage a queued, running or interrupted run\n\n\
      Groups (choose with GROUP=OPTION; add your own with --config-dir DIR)\n$APP_CONFIG_GROUPS\n\
      Examples\n  expbench -m script.path=train.py +script.flags.batch-size=16,32\
      \ world_size=1,2\n  expbench model=hf_bert model.size=tiny parallelism=fsdp\n\
      \  expbench model=hf model.name=openai-community/gpt2 parallelism=tp\n  expbench\
      \ parallelism=pp parallelism.schedule=gpipe verify=true\n  expbench model=moe\
      \ parallelism=ep model.args.routing=skewed\n  expbench model.factory=my_model.py:build\
      \ model.args.width=512\n  expbench compiler=inductor compiler.scope=blocks train.precision=bf16\n\
      \  expbench profiler=none cluster=local cluster.threads_per_rank=1 train.steps=50\n\
      \  expbench -m world_size=1,2 parallelism.bucket_cap_mb=1,25 compiler=eager,inductor\n\
      \  expbench -m parallelism=ddp,zero1,fsdp repeats=auto budget_s=120\n  expbench\
      \ ab revision=main revision=HEAD model.factory=my_model.py:build\n  expbench\
      \ predict model.size=70b parallelism=fsdp world_size=256 hardware=h100\n  expbench\
      \ tune model.factory=my_model.py:build train.global_batch_size=64 budget_s=300\n\
      \  expbench experiment=scaling\n  expbench task=collectives collectives.ops=[all_reduce]\
      \ collectives.sizes_mb=[1,16]\n  expbench -m +env.NCCL_ALGO=Ring,Tree\n  expbench\
      \ -m cluster=slurm cluster.gpus_per_node=8 world_size=8,16 parallelism=ddp,fsdp\n\
      \  expbench cluster=ssh cluster.hosts=[a,b] cluster.gpus_per_node=4\n\nCommon\
      \ keys\n  world_size, device        auto: every accelerator, else 2 CPU ranks\n\
      \  repeats                   fresh launches of each job; confidence intervals\
      \ are across them\n                            auto: until settled to within\
      \ margin_pct, or for budget_s\n  stock                     true: turn off the\
      \ defaults that a plain script lacks\n  verify                    true: first\
      \ check the job against a single-process reference run\n  train.batch_size \
      \         per data-parallel rank (or train.global_batch_size)\n  script.path,\
      \ script.args  your own training script, unchanged, and its arguments\n  data.workers\
      \              DataLoader workers, for a Workload with a dataset\n  train.seq_len,\
      \ train.microbatches, train.steps, train.warmup\n  train.precision         \
      \  fp32, bf16, fp16, pure_bf16, pure_fp16, float8\n  train.optimizer       \
      \    adamw, adam, sgd, none\n  train.mode                full, backward, forward\n\
      \n`expbench --cfg job` prints every key, and `expbench --hydra-help` Hydra's\
      \ own flags.\nExit status: 0 success, 1 a job or a --fail-slower check failed,\
      \ 2 bad input.\n"
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
    disable_existing_loggers: false
  job_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][%(name)s][%(levelname)s] - %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
      file:
        class: logging.FileHandler
        formatter: simple
        filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
    root:
      level: INFO
      handlers:
      - console
      - file
    disable_existing_loggers: false
  env: {}
  mode: null
  searchpath: []
  callbacks: {}
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.sweep.dir=auto
    task:
    - train.microbatches=1,4
    - model=toy
    - model.size=tiny
    - world_size=1
    - repeats=auto
    - margin_pct=50
    - budget_s=20
    - profiler=none
    - train.steps=3
    - train.warmup=2
  job:
    name: expbench
    chdir: null
    override_dirname: budget_s=20,margin_pct=50,model.size=tiny,model=toy,profiler=none,repeats=auto,train.microbatches=1,4,train.steps=3,train.warmup=2,world_size=1
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /src/conf
      schema: yaml
      provider: expbench
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      hardware: null
      cluster: local
      profiler: none
      compiler: eager
      parallelism: ddp
      model: toy
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: default
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: expbench
      hydra/sweeper: basic
      hydra/launcher: expbench
      hydra/output: default
  verbose: false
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
    full:
      args:
        widths:
        - 10
        - 10000
        - 10000
        - 10000
        - 1000
        - 1000
        - 1000
        - 1000
        - 1000
        - 1000
        - 1000
        - 1000
        - 5
      cpu:
        batch_size: 20
        seq_len: null
      accelerator:
        batch_size: 20
        seq_len: null
  factory: null
  args: {}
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
  threads_per_rank: null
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
  batch_size: null
  global_batch_size: null
  seq_len: null
  microbatches: null
  steps: 3
  duration_s: 3.0
  warmup: 2
  mode: full
  precision: fp32
  sync: null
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
world_size: 1
device: auto
repeats: auto
margin_pct: 50.0
budget_s: 20.0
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
