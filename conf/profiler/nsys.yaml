# NVTX ranges for Nsight Systems: nsys profile --capture-range=cudaProfilerApi expbench ...
name: nsys
trace: false
nsys: true
