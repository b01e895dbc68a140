method: ring
