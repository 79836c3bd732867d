"""One module for each kind of source. A converter is a function that takes a `Job` and calls its `write_samples`."""
