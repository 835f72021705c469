"""Offloaded tables: rows in the host's memory or in files."""
