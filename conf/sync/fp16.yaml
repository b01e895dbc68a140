method: fp16
