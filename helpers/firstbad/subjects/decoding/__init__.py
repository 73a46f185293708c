"""Cached decoding against a forward pass with no cache."""
