"""Tensor parallelism: one model on several ranks, each a process that holds a slice of every layer."""
