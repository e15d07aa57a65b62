# Captures forward and backward graphs but runs them with eager kernels: what capture alone costs.
name: aot_eager
backend: aot_eager
