# nago train runs/cifar10 --config experiments/recipes/cifar10_train.yaml --data-dir DATA -n 8 --output runs/cifar10-final
dataset: cifar10
recipe: paper
epochs: 600
batch_size: 96
learning_rate: 0.025
cutout: 16
drop_path: 0
aux_weight: 0
