# nago train runs/sport8 --config experiments/recipes/sport8_train.yaml --data-dir DATA -n 8 --output runs/sport8-final
dataset: sport8
recipe: paper
split: 80/20
epochs: 250
batch_size: 96
learning_rate: 0.025
label_smoothing: 0.1
drop_path: 0.2
aux_weight: 0.4
