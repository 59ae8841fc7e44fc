"""Attention with dropout on its weights, in memory linear in the length."""
