# Three hosts of eight GPUs. Copy this file to describe your own.
hosts: [server2:8, server3:8, server4:8]
device: auto
gpus: null # or a list for each host, as in {server2: [4, 5, 6, 7]}
interface: null # as in eth0
ssh_port: null
env: {} # as in {NCCL_IB_DISABLE: 1}
