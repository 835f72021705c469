"""Preparing the next batch's ids while this one computes."""
