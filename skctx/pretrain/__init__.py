"""Estimators that train a language model on unlabelled texts."""
