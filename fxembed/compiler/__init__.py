"""Capturing a model's methods with Dynamo, and running the passes and Inductor on their graphs."""

from .backend import backend

__all__ = ["backend"]
