"""Blind estimation of a free-form kernel, by alternating between a sharp image and the kernel."""
