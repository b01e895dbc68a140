# The default: sum the gradients as they are, with an allreduce.
method: ring
