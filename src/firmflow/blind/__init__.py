"""Estimation of the noise and the blur from y alone."""
