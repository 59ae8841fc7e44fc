"""FlashAttention-2 in Triton, with the dropout mask generated in registers.

Triton interprets annotations as its own types, so only compile-time arguments have them. `P` is the
`config.KernelConfig`, and other capitalized arguments are pointers. `b`, `h` and `n` index the
batch, the head and the inner block. An array that `P` marks as absent is never read.
"""
