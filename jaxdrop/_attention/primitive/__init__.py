"""The attention primitive, with its derivative, vmap, sharding and lowering rules."""
