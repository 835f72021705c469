"""Random models, loops and plans, each beside its untransformed twin. See `python -m tests.fuzz --help`."""
