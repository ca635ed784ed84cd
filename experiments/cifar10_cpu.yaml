# A search that a CPU finishes in half an hour:
#   nago search experiments/cifar10_cpu.yaml --dataset cifar10 --output runs/cifar10-cpu
space: hnag-small
method: bohb
recipe: paper
train_size: 2500
val_size: 1000
batch_size: 64
min_epochs: 1
max_epochs: 4
trials: 44
seed: 0
