method: local
