"""Joining norms, activations, gates and adds by rule, in whatever order a model calls them."""
