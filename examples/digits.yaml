# The search of `make demo`. The keys are the flags of `nago search`.
dataset: digits
space: hnag-small
max_params: 100k
method: bohb
min_epochs: 1
max_epochs: 4
trials: 13
