# nago train runs/imagenet --config experiments/recipes/imagenet_train.yaml --data-dir DATA -n 8 --output runs/imagenet-final
dataset: imagenet
recipe: paper
max_params: 6M
epochs: 250
batch_size: 1024
learning_rate: 0.5
warmup_epochs: 5
weight_decay: 3e-5
label_smoothing: 0.1
drop_path: 0.2
aux_weight: 0.4
