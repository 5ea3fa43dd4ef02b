"""Putting gates into a model, and running them there."""
