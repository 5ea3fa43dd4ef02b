"""Recipes, the training loop, metrics and resuming."""
