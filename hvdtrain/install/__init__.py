"""Builds Horovod for this environment, caches the wheel, installs it and proves that it works."""
