app_name: expbench
header: ""
footer: ""
template: |
  expbench benchmarks and profiles distributed PyTorch training.

  Usage
    expbench [KEY=VALUE ...]            one job
    expbench -m [KEY=A,B,C ...]         a sweep over every combination
    expbench doctor [KEY=VALUE ...]     check a cluster before spending time on it
    expbench analyze PATH               why a step is slow, from a run's traces or your own
    expbench report DIR                 the table, summary.csv and report.html, from the disk
    expbench compare A B                is B faster or slower? --fail-slower 5 is a gate for CI
    expbench status|resume|cancel DIR   a run that is queued, running or was interrupted

  Groups (choose with GROUP=OPTION; add your own with --config-dir DIR)
  $APP_CONFIG_GROUPS
  Examples
    expbench model=hf_bert model.size=tiny parallelism=fsdp
    expbench model=hf model.name=openai-community/gpt2 parallelism=tp
    expbench parallelism=pp parallelism.schedule=gpipe verify=true
    expbench model.factory=my_model.py:build model.args.width=512
    expbench compiler=inductor compiler.scope=blocks train.precision=bf16
    expbench profiler=none cluster=local cluster.threads_per_rank=1 train.steps=50
    expbench -m world_size=1,2 parallelism.bucket_cap_mb=1,25 compiler=eager,inductor
    expbench experiment=scaling
    expbench task=collectives collectives.ops=[all_reduce] collectives.sizes_mb=[1,16]
    expbench -m +env.NCCL_ALGO=Ring,Tree
    expbench -m cluster=slurm cluster.gpus_per_node=8 world_size=8,16 parallelism=ddp,fsdp
    expbench cluster=ssh cluster.hosts=[a,b] cluster.gpus_per_node=4

  Common keys
    world_size, device        auto: every accelerator, else 2 CPU ranks
    repeats                   fresh launches of each job; intervals are taken across them
    verify                    true: first check the job against one plain process
    train.batch_size          per data-parallel rank (or train.global_batch_size)
    train.seq_len, train.microbatches, train.steps, train.warmup
    train.precision           fp32, bf16, fp16, pure_bf16, pure_fp16
    train.optimizer           adamw, adam, sgd, none
    train.mode                full, backward, forward

  `expbench --cfg job` prints every key, and `expbench --hydra-help` Hydra's own flags.
  Exit status: 0 all well, 1 a job failed or a gate tripped, 2 bad input.
