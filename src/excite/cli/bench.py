class Bench:
    """x"""
