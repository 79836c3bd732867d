"""The layout rules for a directory of files: which paths are samples, and their splits, classes, masks and keys."""

from ocldata.sources.directory.layout import DirectoryLayout, SampleFiles, resolve_layout

__all__ = ["DirectoryLayout", "SampleFiles", "resolve_layout"]
