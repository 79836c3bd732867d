"""The types and primitives that every other layer uses."""
