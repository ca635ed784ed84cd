# nago search experiments/recipes/sport8_search.yaml --data-dir DATA --output runs/sport8
dataset: sport8
recipe: paper
split: 80/20
max_params: 6M
batch_size: 96
learning_rate: 0.025
cutout: 112
label_smoothing: 0
min_epochs: 100
max_epochs: 400
space: hnag
method: bohb
eta: 2
trials: 260
