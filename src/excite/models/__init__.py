"""Building, saving and loading whole models."""

from .factory import create_model
from .files import load, save

__all__ = ["create_model", "load", "save"]
