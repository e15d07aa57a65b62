# A platform of eight. The network is assumed.
name: mi300x
device_name: AMD Instinct MI300X  # its specifications are in expbench/hardware/devices.py
gpus_per_node: 8
inter_node_gbit_s: 3200

# Fitted by benchmarks/prediction_fit.py, to four runs of one model. Its links were not measured.
sustained_efficiency: 0.4
attention_efficiency: 0.36
is_validated: false
