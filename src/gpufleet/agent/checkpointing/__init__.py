"""Takes a job's checkpoints on its node, agrees on them with the other nodes, and uploads them."""
