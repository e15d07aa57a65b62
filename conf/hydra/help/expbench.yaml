app_name: expbench
header: ""
footer: ""
template: |
  expbench benchmarks and profiles distributed PyTorch training.

  Usage
    expbench [KEY=VALUE ...]            one job
    expbench -m [KEY=A,B,C ...]         a sweep over every combination
    expbench [-m] [...] -- COMMAND...   measure any training command; ab and tune take one too
    expbench ab A B [KEY=VALUE ...]     is set-up B faster than A? --fail-slower 5 is a gate for CI
    expbench tune [KEY=A,B ...]         search for the fastest set-up within budget_s
    expbench watch -- COMMAND ...       run a real job to its end, and find what slows or hangs it
    expbench trace DIR                  ask a watched job for a trace now
    expbench export DIR --output FILE   a job as a plain PyTorch script for torchrun
    expbench predict [-m] [KEY=VALUE]   time, memory and cost on hardware=NAME, with no launch
    expbench calibrate --output FILE    measure a cluster into a profile for predict
    expbench doctor [KEY=VALUE ...]     check a cluster before spending time on it
    expbench analyze PATH               explain why a step is slow, from a run's traces or your own
    expbench list [DIR]                 past runs, newest first
    expbench report DIR                 rebuild the table, summary.csv and report.html
    expbench compare A B                the same question, for two runs or sweeps that have finished
    expbench status|resume|cancel DIR   manage a queued, running or interrupted run

  Groups (choose with GROUP=OPTION; add your own with --config-dir DIR)
  $APP_CONFIG_GROUPS
  Examples (docs/tutorial.md walks through one script)
    expbench -- torchrun --nproc-per-node 2 train.py
    expbench -m script.path=train.py +script.flags.batch-size=16,32 world_size=1,2
    expbench model=hf_bert model.size=tiny parallelism=fsdp
    expbench model=hf model.name=openai-community/gpt2 parallelism=tp
    expbench parallelism=pp parallelism.schedule=gpipe verify=true
    expbench model=moe parallelism=ep model.args.routing=skewed
    expbench model.factory=my_model.py:build model.args.width=512
    expbench compiler=inductor compiler.scope=blocks train.precision=bf16
    expbench profiler=none cluster=local cluster.threads_per_rank=1 train.steps=50
    expbench -m world_size=1,2 parallelism.bucket_cap_mb=1,25 compiler=eager,inductor
    expbench -m parallelism=ddp,zero1,fsdp repeats=auto budget_s=120
    expbench ab revision=main revision=HEAD model.factory=my_model.py:build
    expbench predict model.size=70b parallelism=fsdp world_size=256 hardware=h100
    expbench tune model.factory=my_model.py:build train.global_batch_size=64 budget_s=300
    expbench experiment=scaling
    expbench task=collectives collectives.ops=[all_reduce] collectives.sizes_mb=[1,16]
    expbench -m +env.NCCL_ALGO=Ring,Tree
    expbench -m cluster=slurm cluster.gpus_per_node=8 world_size=8,16 parallelism=ddp,fsdp
    expbench cluster=ssh cluster.hosts=[a,b] cluster.gpus_per_node=4

  Common keys
    world_size, device        auto: every accelerator, else 2 CPU ranks
    repeats                   fresh launches of each job; confidence intervals are across them
                              auto: until settled to within margin_pct, or for budget_s
    stock                     true: turn off the defaults that a plain script lacks
    verify                    true: first check the job against a single-process reference run
    train.batch_size          per data-parallel rank (or train.global_batch_size)
    script.path, script.args  your own training script, unchanged, and its arguments
    data.workers              DataLoader workers, for a Workload with a dataset
    train.seq_len, train.microbatches, train.steps, train.warmup
    train.precision           fp32, bf16, fp16, pure_bf16, pure_fp16, float8
    train.optimizer           adamw, adam, sgd, none
    train.mode                full, backward, forward

  `expbench --cfg job` prints every key, and `expbench --hydra-help` Hydra's own flags.
  Exit status: 0 success, 1 a job or a --fail-slower check failed, 2 bad input, 3 undecided.
