"""Loads safetensors checkpoints into GPU memory, from a ckptfs mount or any other filesystem."""

from ckptfs_gpu._library import Method, Report
from ckptfs_gpu._loader import Loader, empty_cache, load_file
from ckptfs_gpu._slices import Index

__all__ = ["Index", "Loader", "Method", "Report", "empty_cache", "load_file"]
