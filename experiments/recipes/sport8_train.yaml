# nago train runs/sport8 --config experiments/recipes/sport8_train.yaml --data-dir DATA -n 8 --output runs/sport8-final
dataset: sport8
recipe: paper
split: 80/20
epochs: 600
batch_size: 96
learning_rate: 0.025
cutout: 112
label_smoothing: 0
drop_path: 0
aux_weight: 0
