# nago search experiments/recipes/imagenet_search.yaml --data-dir DATA --output runs/imagenet
dataset: imagenet
recipe: paper
train_size: 100k
max_params: 6M
batch_size: 128
learning_rate: 0.1
weight_decay: 3e-5
min_epochs: 10
max_epochs: 40
space: hnag
method: bohb
eta: 2
trials: 260
