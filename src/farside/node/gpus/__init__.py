"""A machine's GPUs: finding them, handing them to a job, and seeing who uses them."""

from farside.node.gpus.gpu import Gpu

__all__ = ["Gpu"]
