# Send gradients as fp16, which halves the traffic.
method: fp16
