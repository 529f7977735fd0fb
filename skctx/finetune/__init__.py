"""Estimators that train the encoder itself."""
