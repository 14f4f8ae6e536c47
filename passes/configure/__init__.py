"""Passes that record in a kernel what its launcher knows or wants. They start the pipeline of a variant."""
