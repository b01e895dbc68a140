"""One rank of each contender. All train the same task on the same microbatches."""
