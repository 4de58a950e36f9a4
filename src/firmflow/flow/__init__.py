"""The interpolant between noise and image, and the interface that all estimators implement."""
