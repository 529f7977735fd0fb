"""Checkpoints: finding their files, reading their configuration and loading their weights."""
