"""Shows what a change to a repository does to its fleets: resources, cost and checks."""
