"""Where samples are stored: tar shards, directories, tables, map-style datasets and generated data."""
