# nago train runs/mit67 --config experiments/recipes/mit67_train.yaml --data-dir DATA -n 8 --output runs/mit67-final
dataset: mit67
recipe: paper
split: 80/20
epochs: 600
batch_size: 96
learning_rate: 0.025
cutout: 112
label_smoothing: 0
drop_path: 0
aux_weight: 0
