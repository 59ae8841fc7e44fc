"""The implementations of attention, and the table that selects one."""
