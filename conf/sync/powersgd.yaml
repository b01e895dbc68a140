# PowerSGD: send a low-rank approximation of each gradient.
method: powersgd
