"""File I/O for images, kernels and masks. No module imports torch, and codecs are imported lazily."""
