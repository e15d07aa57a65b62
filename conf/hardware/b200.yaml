# A DGX B200. nvidia.com/en-us/data-center/dgx-b200 gives the network.
name: b200
device_name: NVIDIA B200  # its specifications are in expbench/hardware/devices.py
gpus_per_node: 8
inter_node_gbit_s: 3200

# Fitted by benchmarks/prediction_fit.py.
sustained_efficiency: 0.64
attention_efficiency: 0.6
