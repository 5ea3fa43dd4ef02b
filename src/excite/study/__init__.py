"""`compare`: paired runs and their statistics."""
