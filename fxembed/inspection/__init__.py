"""Seeing what was rewritten, and checking it."""
