# nago search experiments/recipes/cifar10_mobo.yaml --data-dir DATA --output runs/cifar10-mobo
dataset: cifar10
recipe: paper
max_params: 4M
batch_size: 96
learning_rate: 0.025
cutout: 16
max_epochs: 60
space: hnag
method: mobo-bnn
objectives: [val_error, memory]
engine: local
parallel: 8
trials: 240
