# Any timm model, classifying images of its own input size. model.args goes to timm.create_model.
library: timm
name: ""
pretrained: false
builder: expbench.models.timm_named:build
has_tp_plan: false
size: full
sizes:
  tiny:  # the same network on a small batch
    cpu: {batch_size: 2}
    accelerator: {batch_size: 2}
  full:
    cpu: {batch_size: 4}
    accelerator: {batch_size: 32}
