"""Shared building blocks: the generator, noise, the backward rule and argument validation."""
