"""Classifying without labelled rows."""
