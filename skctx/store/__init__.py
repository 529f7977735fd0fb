"""The feature cache. It maps keys to arrays and has no knowledge of models."""
