"""Build a task without holding all of its weights, so that it can be sharded or measured."""
