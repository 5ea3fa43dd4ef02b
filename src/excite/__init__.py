from .layers import *
from .ops import backend
