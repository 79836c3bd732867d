"""Each pass takes a plan and returns a plan that delivers the same batches."""
