# Accepts whatever was launched.
device: auto
