"""A table: its weight, its gradient, its store, and what was done with it."""
