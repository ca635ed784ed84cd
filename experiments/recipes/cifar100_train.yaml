# nago train runs/cifar100 --config experiments/recipes/cifar100_train.yaml --data-dir DATA -n 8 --output runs/cifar100-final
dataset: cifar100
recipe: paper
epochs: 600
batch_size: 96
learning_rate: 0.025
cutout: 16
drop_path: 0
aux_weight: 0
