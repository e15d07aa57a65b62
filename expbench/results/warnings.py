"""The warnings that follow from running a job. A function's name is the warning's kind."""

from functools import partial

from expbench.config.warnings import JobWarning, job_warning

# The messages of these come from a Workload's caveats, and from a diagnosis.
workload = partial(JobWarning, "workload")
diagnosis = partial(JobWarning, "diagnosis")

# The model


@job_warning
def setting_undone(what: str, key: str) -> str:
    return f"The model's code changes torch's {what}. That was undone: set {key} instead."


@job_warning
def no_blocks() -> str:
    return (
        "No repeated blocks were found, so FSDP gathers the whole model at once and saves "
        "little memory. Name them in Workload.blocks."
    )


@job_warning
def experts_not_in_float8() -> str:
    return "The routed experts compute in bf16: train.precision=float8 converts nn.Linear alone."


@job_warning
def eval_mode() -> str:
    return (
        "The model is in eval mode and was measured that way. Call .train() if that is a mistake."
    )


@job_warning
def non_finite_loss(step: int, is_fp16: bool) -> str:
    fix = "use train.precision=bf16" if is_fp16 else "set train.clip_norm"
    return (
        f"The loss is non-finite (NaN or inf) at step {step}, and arithmetic on such values can "
        f"run at a different speed. Lower train.lr, or {fix}."
    )


@job_warning
def skipped_updates(steps: int) -> str:
    return (
        f"The gradient scaler skipped the optimizer in {steps} timed steps, which makes them "
        "look fast. Raise train.warmup, or use train.precision=bf16."
    )


@job_warning
def unbucketed_gradients(share: float) -> str:
    return (
        f"{share:.0%} of the gradients are all-reduced one by one, which is slower than in DDP's "
        "buckets. For those, Workload.step has to run one backward after calling the module or "
        "one of its children, from the first step on."
    )


@job_warning
def changing_call_order() -> str:
    return (
        "The modules that are called change from step to step. Under FSDP, expbench then checks "
        "that all ranks agree, which adds a few network round trips to each block."
    )


# Compilation


@job_warning
def nothing_compiled(other_scope: str) -> str:
    return (
        "Nothing was compiled, so this is the time of eager mode. "
        f"See why with verbose=true, or try compiler.scope={other_scope}."
    )


@job_warning
def compiled_while_timed() -> str:
    return (
        "The model was compiled or recompiled in a timed step, which inflates its time. Raise "
        "train.warmup, try compiler.dynamic=true, or see the cause with verbose=true."
    )


@job_warning
def recompile_limit() -> str:
    return (
        "Dynamo hit its recompile limit, so part of the model ran eagerly. "
        "Try compiler.dynamic=true, or see the cause with verbose=true."
    )


@job_warning
def cuda_graphs_skipped() -> str:
    return "Part of the model ran without CUDA graphs. Rank 0's log says why."


# The measurement

NOISE = ("noisy_launches", "noisy_steps")


@job_warning
def noisy_launches(half_width: float, is_adaptive: bool) -> str:
    return (
        f"Noisy result: the 95% interval across launches is ±{half_width:.0%}. Stop other work "
        f"on the machine, or {'raise budget_s' if is_adaptive else 'use repeats=auto'}."
    )


@job_warning
def noisy_steps(spread: float) -> str:
    return (
        f"Noisy result: the middle half of a launch's steps spans {spread:.0%} of their "
        "median. Stop other work on the machine, or raise train.steps and repeats."
    )


@job_warning
def recurring_slow_step(
    every: float, is_regular: bool, slow_ms: float, usual_ms: float, share: float
) -> str:
    period = f"every {every:.0f} steps" if is_regular else f"about once in {every:.0f} steps"
    return (
        f"A slow step recurs {period}: it takes {slow_ms:,.1f} ms where the others take "
        f"{usual_ms:,.1f} ms, which costs {share:.0%} of the time. Throughput includes it, and "
        "the median step time does not."
    )


@job_warning
def whole_launches(has_workers: bool = False) -> str:
    why = "The two jobs may not fit in memory together"
    if has_workers:
        why = "A DataLoader's workers or other threads would load ahead in the other side's turns"
    return (
        f"{why}, so whole launches were alternated instead of short turns. The comparison is just "
        "as valid, but needs more time for the same precision."
    )


@job_warning
def data_loading(finding: str) -> str:
    return f"{finding}."


@job_warning
def padding(finding: str) -> str:
    return f"{finding}."


@job_warning
def uncounted_samples() -> str:
    return (
        "The script's samples could not be counted at its model, so throughput is unknown, and the "
        "job is only compared with those whose steps have the same inputs. Set "
        "script.samples_per_rank, or script.samples_per_step for all ranks together."
    )


@job_warning
def same_batch_on_every_rank() -> str:
    return (
        "The data-parallel ranks all train on the same batch, and each one's samples are counted. "
        "Unless the data is synthetic, give the DataLoader a DistributedSampler."
    )


@job_warning
def unsteady_run() -> str:
    return (
        "The script changed its batch size or its optimizer during the timed steps, so they do "
        "not measure one steady state. Raise train.warmup past that point."
    )


@job_warning
def peak_of_smaller_batches(what: str) -> str:
    return f"The peak memory was measured without {what}, so it may be too low."


@job_warning
def no_process_group(ranks: int) -> str:
    return (
        f"The script never called init_process_group, so these are {ranks} separate copies of it, "
        "which do not communicate."
    )


@job_warning
def ranks_without_steps(measured: int, group: int) -> str:
    return (
        f"The script's process group has {group} ranks, and only {measured} took steps on this "
        "node. Throughput, memory and MFU leave out the others."
    )


@job_warning
def ended_before_profiling(steps: int) -> str:
    return (
        f"The script ended after {steps} steps, when it had been timed but not yet profiled. "
        "Make it train for longer, or lower train.steps."
    )


@job_warning
def launches_added_elsewhere(what: str) -> str:
    return (
        f"Launches were added after {what} had changed, so this job's figures may mix two "
        "different things. Run it again if the change affects its speed."
    )


@job_warning
def launches_on_other_nodes(node_sets: list[str]) -> str:
    return (
        f"The launches ran on different nodes ({'; '.join(each[:200] for each in node_sets[:3])}), "
        "which may differ in speed. Run the job again to measure it on one set."
    )


@job_warning
def not_profiled(missing: list[str]) -> str:
    return f"The step times are complete, but the first launch ended without {', '.join(missing)}."


@job_warning
def failed_after_timing(rank: int | None, message: str) -> str:
    who = "A rank" if rank is None else f"Rank {rank}"
    return f"{who} failed after the timed steps, which were kept: {message.splitlines()[0]}"


@job_warning
def slots_look_like_a_port(host: str, slots: int) -> str:
    return (
        f"{host}:{slots} gives {host} {slots} slots. If that is ssh's port, remove it and set "
        f"cluster.ssh_options=[-p,{slots}]. If not, write '{host} slots={slots}'."
    )


@job_warning
def nccl_uses_sockets(nodes: list[str], fabric: str | None) -> str:
    return (
        f"NCCL fell back to TCP sockets on {', '.join(nodes[:8])}, which has {fabric}. Its reason "
        "is in the rank's log. Check NCCL_IB_DISABLE and NCCL_NET, that libibverbs or aws-ofi-nccl "
        "is installed, and that a container has /dev/infiniband."
    )


@job_warning
def slow_node(name: str, what: str, share: float) -> str:
    return (
        f"{name} is slow: its {what} is {share:.0%} of the other nodes' median. Every rank will "
        "wait for it, so leave it out, or look for another process on it."
    )


@job_warning
def revision_unused(commit: str) -> str:
    return (
        f"The job imported no Python file of revision {commit[:12]}, so it may run the same code "
        "at every revision. Check that model.factory is in the repository, or imports from it."
    )


@job_warning
def uncommitted_changes(repository: str) -> str:
    return (
        f"{repository} has uncommitted changes, which no revision includes. Commit them, or "
        "measure the working tree with revision=null."
    )


@job_warning
def steps_got_faster(share: float) -> str:
    return f"Steps got {share:.0%} faster while being timed. Raise train.warmup."


@job_warning
def steps_got_slower(share: float) -> str:
    return (
        f"Steps got {share:.0%} slower while being timed. Look for throttling, other load "
        "or a leak in the model, and compare jobs at the same train.steps."
    )


@job_warning
def throttled(ranks: list[int], reasons: list[str], share: float, clocks: str) -> str:
    whose = f"rank {ranks[0]}" + (f" and {len(ranks) - 1} more" if len(ranks) > 1 else "")
    return (
        f"The GPU of {whose} was throttled ({', '.join(reasons)}) for up to {share:.0%} of the "
        f"timed steps, down to {clocks}. The result then depends on cooling and on the power "
        "limit: see `nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE`."
    )


@job_warning
def mfu_above_peak() -> str:
    return "MFU is above 100%, so the peak is too low for this dtype. Set cluster.peak_tflops."


@job_warning
def uncounted_flops(operators: list[str]) -> str:
    return (
        f"The FLOPs of {', '.join(operators)} could not be counted, so FLOPs and MFU are lower "
        "bounds. Give a custom operator a formula with "
        "torch.utils.flop_counter.register_flop_formula, or set model.flops_per_sample."
    )


@job_warning
def convolutions_without_tf32() -> str:
    return (
        "Convolutions and RNNs ran in full fp32, where torch's default lets cuDNN use TF32, so "
        "your own script may be faster. Set train.cudnn_tf32=true, or false to keep this."
    )


@job_warning
def not_measured(what_is_missing: str, reason: str, fix: str = "") -> str:
    return f"{what_is_missing} ({reason.splitlines()[0]}). {fix}".strip()


@job_warning
def no_memory_timeline() -> str:
    return (
        "There is no memory timeline, because replaying a CUDA graph allocates nothing. "
        "Read the snapshot, or profile without CUDA graphs."
    )


@job_warning
def no_graphviz() -> str:
    return "graph.dot was not drawn: install Graphviz to get graph.svg too."


@job_warning
def nsys_not_recording() -> str:
    return (
        "Nsight Systems does not seem to be recording: start with `nsys profile "
        "--capture-range=cudaProfilerApi --capture-range-end=stop expbench ...`."
    )


@job_warning
def no_diagnosis(reason: str) -> str:
    return f"There is no diagnosis: {reason}"


# Verification


@job_warning
def lossy_gradients(error: float) -> str:
    return (
        f"Compression changes gradients by up to {error:.2%}. Check that your model still "
        "converges, or use parallelism.comm_hook=none."
    )


@job_warning
def weak_verification(parameter: str, error: float, is_fp32: bool) -> str:
    fix = "a smaller model or a larger batch" if is_fp32 else "train.precision=fp32"
    return (
        f"Verification is weak here: the gradient of {parameter} is {error:.0%} off, but rounding "
        f"alone changes the reference gradient about as much. Verify with {fix} too."
    )


@job_warning
def change_not_made(override: str, reason: str | None) -> str:
    return f"{override} changed nothing: {reason or 'the script already has it'}."


@job_warning
def untouched_ran_out() -> str:
    return (
        "The untouched script ran out of memory, so it was not checked whether the changed one "
        "trains the same. To check that, run the same changes with a smaller batch or model."
    )


@job_warning
def other_randomness(overrides: str, has_other_batches: bool) -> str:
    what = (
        "the batches differ from the untouched script's, in their order or random augmentation"
        if has_other_batches
        else "the script draws other random numbers than untouched, as for dropout's masks"
    )
    return (
        f"With {overrides}, {what}. With that randomness taken out it trains the same, so expect "
        "the results of another seed."
    )


@job_warning
def does_not_repeat(overrides: str) -> str:
    return (
        f"{overrides} could not be checked: two launches of the untouched script differ too much "
        "from each other. Seed all of its random generators, or lower its learning rate."
    )


@job_warning
def no_update_compared(overrides: str) -> str:
    return (
        f"{overrides} could not be checked: no weight changed in the first steps, as when a "
        "gradient scaler skips them. Raise train.warmup."
    )


@job_warning
def lossy_updates(error: float) -> str:
    return (
        "PowerSGD changes the training, so the job is not judged: its first updates differ from "
        f"the untouched script's by up to {error:.0%}."
    )
