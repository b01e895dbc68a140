"""Records in large files, read by an index of their offsets."""
