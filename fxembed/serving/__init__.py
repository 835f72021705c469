"""From training to serving: an exported program, and the rows that have changed since."""
