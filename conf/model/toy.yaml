# A ReLU MLP whose first layers hold nearly all of its weights.
name: toy
builder: expbench.models.synthetic:toy
has_tp_plan: false
size: full
sizes:
  tiny:
    args: {widths: [10, 200, 200, 200, 20, 20, 5]}
    cpu: {batch_size: 20}
    accelerator: {batch_size: 20}
  full:  # 217,143,005 parameters
    args: {widths: [10, 10000, 10000, 10000, 1000, 1000, 1000, 1000, 1000, 1000, 1000, 1000, 5]}
    cpu: {batch_size: 20}
    accelerator: {batch_size: 20}
