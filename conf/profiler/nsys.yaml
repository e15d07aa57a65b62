# NVTX ranges for Nsight Systems:
#   nsys profile --capture-range=cudaProfilerApi --capture-range-end=stop expbench profiler=nsys
name: nsys
trace: false
nsys: true
