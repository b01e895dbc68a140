"""`hvdtrain selftest`: try each promise with real jobs, on the devices at hand."""
