"""Stochastic depth that skips the computation of dropped examples."""
