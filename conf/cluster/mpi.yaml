# Open MPI's mpirun starts the work on each host. The ranks still talk over gloo or NCCL.
name: mpi
hosts: []         # or hostfile: lines of `HOST slots=N`
gpus_per_node: 0  # 0 runs on CPU
export: []        # variables of your shell to pass on
project: null     # as is usual under MPI, your files are at the same path on every host
