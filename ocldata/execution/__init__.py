"""Plans, the loop that runs their stages, the executors, and the transfer to a device."""
