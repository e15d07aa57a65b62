# Super SloMo: a U-Net estimates the flow between two frames, and another refines it to make the
# frame between them.
name: super_slomo
builder: expbench.models.slomo:build
has_tp_plan: false
size: full
sizes:
  tiny:
    args: {channels: [8, 16, 16], image_size: 32}
    cpu: {batch_size: 4}
    accelerator: {batch_size: 6}
  full:
    args: {channels: [32, 64, 128, 256, 512, 512], image_size: 352}
    cpu: {batch_size: 1}
    accelerator: {batch_size: 6}
