# Your own model. The factory is called as build(batch_size=GLOBAL_BATCH, **args) and returns
# (module, inputs) or an expbench.Workload; see docs/your-own-model.md.
name: custom
factory: null  # file.py:function or package.module:function
args: {}
