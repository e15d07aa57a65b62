# A trace with operators' shapes, Python stacks and allocations. Larger, and slower to record.
name: full
shapes: true
stacks: true
memory: true
