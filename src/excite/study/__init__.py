"""`compare` and `judge`: paired runs and their statistics."""

from .judging import judge
from .own import compare
from .results import Result, Study

__all__ = ["Result", "Study", "compare", "judge"]
