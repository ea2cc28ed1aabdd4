# Two workers on borrowed capacity. From this folder, with PyTorch installed:
#   allot run -f job.yaml
name: regression
command: [torchrun, train.py]
queue: shared
workers: 2
grace: 1m
