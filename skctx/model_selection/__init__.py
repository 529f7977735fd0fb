"""Searches over layers, poolings and regularization that share one pass of the encoder."""
