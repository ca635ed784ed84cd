# nago search experiments/recipes/cifar100_search.yaml --data-dir DATA --output runs/cifar100
dataset: cifar100
recipe: paper
max_params: 4M
batch_size: 96
learning_rate: 0.025
cutout: 16
min_epochs: 30
max_epochs: 120
space: hnag
method: bohb
eta: 2
trials: 260
