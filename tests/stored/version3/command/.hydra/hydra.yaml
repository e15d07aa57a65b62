hydra:
  run:
    dir: command
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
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
    template: "expbench benchmarks and profiles distributed PyTorch training.\n\nUsage\n
      \ expbench [KEY=VALUE ...]            one job\n  expbench -m [KEY=A,B,C ...]         a
      sweep over every combination\n  expbench [-m] [...] -- COMMAND...   measure any
      training command; ab and tune take one too\n  expbench ab A B [KEY=VALUE ...]     is
      set-up B faster than A? --fail-slower 5 is a gate for CI\n  expbench tune [KEY=A,B
      ...]         search for the fastest set-up within budget_s\n  expbench watch --
      COMMAND ...       run a real job to its end, and find what slows or hangs it\n  expbench
      trace DIR                  ask a watched job for a trace now\n  expbench export
      DIR --output FILE   a job as a plain PyTorch script for torchrun\n  expbench predict
      [-m] [KEY=VALUE]   time, memory and cost on hardware=NAME, with no launch\n  expbench
      calibrate --output FILE    measure a cluster into a profile for predict\n  expbench
      doctor [KEY=VALUE ...]     check a cluster before spending time on it\n  expbench
      analyze PATH               explain why a step is slow, from a run's traces or your
      own\n  expbench list [DIR]                 past runs, newest first\n  expbench report
      DIR                 rebuild the table, summary.csv and report.html\n  expbench compare
      A B                the same question, for two runs or sweeps that have finished\n
      \ expbench status|resume|cancel DIR   manage a queued, running or interrupted run\n\nGroups
      (choose with GROUP=OPTION; add your own with --config-dir DIR)\n$APP_CONFIG_GROUPS\nExamples
      (docs/tutorial.md walks through one script)\n  expbench -- torchrun --nproc-per-node
      2 train.py\n  expbench -m script.path=train.py +script.flags.batch-size=16,32 world_size=1,2\n
      \ expbench model=hf_bert model.size=tiny parallelism=fsdp\n  expbench model=hf model.name=openai-community/gpt2
      parallelism=tp\n  expbench parallelism=pp parallelism.schedule=gpipe verify=true\n
      \ expbench model=moe parallelism=ep model.args.routing=skewed\n  expbench model.factory=my_model.py:build
      model.args.width=512\n  expbench compiler=inductor compiler.scope=blocks train.precision=bf16\n
      \ expbench profiler=none cluster=local cluster.threads_per_rank=1 train.steps=50\n
      \ expbench -m world_size=1,2 parallelism.bucket_cap_mb=1,25 compiler=eager,inductor\n
      \ expbench -m parallelism=ddp,zero1,fsdp repeats=auto budget_s=120\n  expbench ab
      revision=main revision=HEAD model.factory=my_model.py:build\n  expbench predict
      model.size=70b parallelism=fsdp world_size=256 hardware=h100\n  expbench tune model.factory=my_model.py:build
      train.global_batch_size=64 budget_s=300\n  expbench experiment=scaling\n  expbench
      task=collectives collectives.ops=[all_reduce] collectives.sizes_mb=[1,16]\n  expbench
      -m +env.NCCL_ALGO=Ring,Tree\n  expbench -m cluster=slurm cluster.gpus_per_node=8
      world_size=8,16 parallelism=ddp,fsdp\n  expbench cluster=ssh cluster.hosts=[a,b]
      cluster.gpus_per_node=4\n\nCommon keys\n  world_size, device        auto: every
      accelerator, else 2 CPU ranks\n  repeats                   fresh launches of each
      job; confidence intervals are across them\n                            auto: until
      settled to within margin_pct, or for budget_s\n  stock                     true:
      turn off the defaults that a plain script lacks\n  verify                    true:
      first check the job against a single-process reference run\n  train.batch_size          per
      data-parallel rank (or train.global_batch_size)\n  script.path, script.args  your
      own training script, unchanged, and its arguments\n  data.workers              DataLoader
      workers, for a Workload with a dataset\n  train.seq_len, train.microbatches, train.steps,
      train.warmup\n  train.precision           fp32, bf16, fp16, pure_bf16, pure_fp16,
      float8\n  train.optimizer           adamw, adam, sgd, none\n  train.mode                full,
      backward, forward\n\n`expbench --cfg job` prints every key, and `expbench --hydra-help`
      Hydra's own flags.\nExit status: 0 success, 1 a job or a --fail-slower check failed,
      2 bad input, 3 undecided.\n"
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
  mode: RUN
  searchpath: []
  callbacks: {}
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.run.dir=command
    task:
    - repeats=2
    - train.steps=4
    - train.warmup=2
    - profiler.steps=1
  job:
    name: expbench
    chdir: null
    override_dirname: profiler.steps=1,repeats=2,train.steps=4,train.warmup=2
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
    cwd: /mnt/project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /mnt/venv/lib/python3.11/site-packages/expbench/conf
      schema: yaml
      provider: expbench
    - path: ''
      schema: structured
      provider: schema
    output_dir: /mnt/project/command
    choices:
      experiment: null
      hardware: null
      cluster: local
      profiler: trace
      compiler: eager
      parallelism: ddp
      model: llama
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
