# The default: use whichever processes and hosts the job was started on.
device: auto
