# No trace.
name: none
trace: false
