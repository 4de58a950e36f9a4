"""Learned estimators of E[x₁ | x_t, y], their networks, and the files that store them."""
