"""Measuring position bias, and correcting clicks for it."""

# Importing a click model makes its name known to the settings and to `Bias.from_dict`.
from ulter.bias.cascade import Cascade

__all__ = ["Cascade"]
