"""Unbiased learning to rank from click logs."""

import lazy_loader

__version__ = "0.3.0.dev0"

# __init__.pyi lists the public names. Each is imported on first use, so that `ulter --help` is quick and
# `ulter.serving` loads no NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
