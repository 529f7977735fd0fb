"""Small models that train on frozen features."""
