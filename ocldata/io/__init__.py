"""Locations, remote files and the cache directory."""
