"""Stores other than the plain one, each for the rows that one process holds."""
