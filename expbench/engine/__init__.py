"""What runs on a node: the runner, its ranks and their step loop."""
