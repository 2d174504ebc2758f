"""Synthetic data: a private generator writes candidates, and a private judge keeps the best of them."""
