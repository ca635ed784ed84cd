"""Written by `make reference` from the declarations in nago/settings."""

import os
from typing import Any, TypedDict

class SharedKeywords(TypedDict, total=False):
    output: str | os.PathLike[str] | None
    seed: float | str | None
    plugins: Any
    data_dir: str | os.PathLike[str] | None
    split: str | None
    image_size: Any
    train_size: float | str | None
    val_size: float | str | None
    avoid_seed: float | str | None
    splits_of: str | os.PathLike[str] | None
    layout: str | None
    target: str | None
    path_column: str | None
    label_column: Any
    split_column: str | None
    group_column: str | None
    label_pattern: str | None
    group_pattern: str | None
    batch_size: float | str | None
    learning_rate: float | str | None
    warmup_epochs: float | str | None
    momentum: float | str | None
    weight_decay: float | str | None
    grad_clip: float | str | None
    augment: str | None
    cutout: float | str | None
    label_smoothing: float | str | None
    drop_path: float | str | None
    aux_weight: float | str | None
    recipe: str | None
    optimizer: str | None
    schedule: str | None
    average: float | str | None
    mixup: float | str | None
    cutmix: float | str | None
    class_weights: Any
    loss: Any
    transform: Any
    device: str | None
    precision: str | None
    compile: bool | str | None
    low_memory: bool | str | None
    workers: float | str | None
    map_cache: float | str | None
    backend: str | None

class FitKeywords(SharedKeywords, total=False):
    epochs: float | str | None
    tensorboard: bool | str | None
    keep_best: bool | str | None
    tune_epochs: float | str | None
    init_from: str | os.PathLike[str] | None

class FitManyKeywords(FitKeywords, total=False):
    folds: float | str | None
    engine: Any
    parallel: float | str | None
    trial_timeout: float | str | None
    retries: float | str | None
    per_gpu: float | str | None
    partition: str | None
    account: str | None
    gpus: Any
    cpus: float | str | None
    mem: Any
    time: Any
    setup: Any
    sbatch: Any
    driver_sbatch: Any
    poll_interval: float | str | None
    address: str | None
    client: Any
    tls_ca: str | os.PathLike[str] | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None

class SearchKeywords(SharedKeywords, total=False):
    space: Any
    stages: float | str | None
    pins: Any
    ranges: Any
    top: Any
    mid: Any
    bottom: Any
    max_params: float | str | None
    stage_ratios: Any
    channel_ratios: Any
    ops: Any
    separable: float | str | None
    top_merge: Any
    mid_merge: Any
    bottom_merge: Any
    downsample: str | None
    method: Any
    objectives: Any
    directions: Any
    limits: Any
    trunks: Any
    repeats: float | str | None
    start_from: Any
    signals: str | None
    baselines: Any
    prune: bool | str | None
    latency: Any
    detach: bool | str | None
    keep_checkpoints: bool | str | None
    min_epochs: float | str | None
    max_epochs: float | str | None
    eta: float | str | None
    budgets: Any
    trials: float | str | None
    total_epochs: float | str | None
    max_hours: float | str | None
    encoder: Any
    proxy: str | None
    pairs: float | str | None
    engine: Any
    parallel: float | str | None
    trial_timeout: float | str | None
    retries: float | str | None
    per_gpu: float | str | None
    partition: str | None
    account: str | None
    gpus: Any
    cpus: float | str | None
    mem: Any
    time: Any
    setup: Any
    sbatch: Any
    driver_sbatch: Any
    poll_interval: float | str | None
    address: str | None
    client: Any
    tls_ca: str | os.PathLike[str] | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None

class RefineKeywords(SharedKeywords, total=False):
    epochs: float | str | None
    trial: float | str | None
    pool: float | str | None
    max_params: float | str | None
    method: Any
    objectives: Any
    directions: Any
    limits: Any
    repeats: float | str | None
    signals: str | None
    baselines: Any
    prune: bool | str | None
    latency: Any
    detach: bool | str | None
    keep_checkpoints: bool | str | None
    trials: float | str | None
    total_epochs: float | str | None
    max_hours: float | str | None
    encoder: Any
    proxy: str | None
    pairs: float | str | None
    engine: Any
    parallel: float | str | None
    trial_timeout: float | str | None
    retries: float | str | None
    per_gpu: float | str | None
    partition: str | None
    account: str | None
    gpus: Any
    cpus: float | str | None
    mem: Any
    time: Any
    setup: Any
    sbatch: Any
    driver_sbatch: Any
    poll_interval: float | str | None
    address: str | None
    client: Any
    tls_ca: str | os.PathLike[str] | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None
    dataset: Any

class AutoKeywords(TypedDict, total=False):
    max_hours: float | str | None
    epochs: float | str | None
    augment: str | None
    objective: str | None
    class_weights: Any
    pretrained: bool | str | None
    int8: bool | str | None
    unlabelled: str | os.PathLike[str] | None
    start_from: str | os.PathLike[str] | None
    limits: Any
    latency: Any
    detach: bool | str | None
    output: str | os.PathLike[str] | None
    seed: float | str | None
    plugins: Any
    data_dir: str | os.PathLike[str] | None
    split: str | None
    image_size: Any
    layout: str | None
    target: str | None
    path_column: str | None
    label_column: Any
    split_column: str | None
    group_column: str | None
    label_pattern: str | None
    group_pattern: str | None
    device: str | None
    precision: str | None
    compile: bool | str | None
    low_memory: bool | str | None
    workers: float | str | None
    map_cache: float | str | None
    backend: str | None
    engine: Any
    parallel: float | str | None
    trial_timeout: float | str | None
    retries: float | str | None
    per_gpu: float | str | None
    partition: str | None
    account: str | None
    gpus: Any
    cpus: float | str | None
    mem: Any
    time: Any
    setup: Any
    sbatch: Any
    driver_sbatch: Any
    poll_interval: float | str | None
    address: str | None
    client: Any
    tls_ca: str | os.PathLike[str] | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None
