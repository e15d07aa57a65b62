# One chrome trace per rank, recorded after the timed steps of the first launch, and its diagnosis.
name: trace
trace: true
wait: 0    # steps to let pass
warmup: 1  # steps under the profiler that are thrown away
steps: 3
ranks: []  # empty: all, up to max_ranks
