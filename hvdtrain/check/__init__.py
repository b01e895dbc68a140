"""The tests of `hvdtrain check` that cost too much for every run."""
