# nago search experiments/recipes/flowers102_search.yaml --data-dir DATA --output runs/flowers102
dataset: flowers102
recipe: paper
split: 80/20
max_params: 6M
batch_size: 96
learning_rate: 0.025
cutout: 112
label_smoothing: 0
min_epochs: 30
max_epochs: 120
space: hnag
method: bohb
eta: 2
trials: 260
