# ResNet-50 (v1.5) as transformers builds it, classifying images. It needs no torchvision.
name: resnet50
builder: expbench.models.resnet:build
has_tp_plan: false
size: full
sizes:
  tiny:
    args: {width: 16, depths: [1, 2, 1], classes: 10, image_size: 64}
    cpu: {batch_size: 8}
    accelerator: {batch_size: 32}
  full:  # 25,557,032 parameters
    args: {width: 64, depths: [3, 4, 6, 3], classes: 1000, image_size: 224}
    cpu: {batch_size: 2}
    accelerator: {batch_size: 32}
