"""Helpers that know nothing of tables: text, traversal and source lines."""
