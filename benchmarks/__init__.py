"""Comparisons with baselines and published figures. Run each as `python -m benchmarks.NAME`."""
