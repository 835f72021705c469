"""What stands in a rewritten graph, and its autograd."""
