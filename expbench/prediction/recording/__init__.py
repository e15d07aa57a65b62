"""Recording what one rank does for one microbatch, on tensors that hold no data."""
