# Local SGD: ranks take several steps alone, and then average their weights.
method: local
