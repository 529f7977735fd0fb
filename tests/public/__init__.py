"""Behaviour of the public interface alone, so that these tests hold through any redesign of the internals."""
