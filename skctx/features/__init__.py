"""The vectorizers, which turn texts into features with a frozen encoder, and their cache."""
