"""HTML pages, plots, gate maps and Grad-CAM."""

from .explanation import Explanation, explain
from .gradcam import grad_cam

__all__ = ["Explanation", "explain", "grad_cam"]
