# Hands a sweep's jobs to expbench's driver. Where they run is the `cluster` group's business.
_target_: hydra_plugins.expbench_launcher.ExpbenchLauncher
