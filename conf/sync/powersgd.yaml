method: powersgd
