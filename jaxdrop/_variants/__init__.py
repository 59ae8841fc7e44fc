"""The dropout variants. Each defines its noise shape and formulas, and calls `run_variant`."""
