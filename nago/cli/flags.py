"""The flags that stand for settings of the API. Their values stay text, since the API reads and checks them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    """`value` names what follows the flag. Without one, it is a switch that also has a `--no-` form."""

    key: str
    value: str | None
    help: str
    repeats: bool = False


_DATASET = Flag("dataset", "NAME|FOLDER", "A folder of images, or a name from nago list datasets. Default: digits.")
_DATA_DIR = Flag("data_dir", "DIR", "Where a named data set lies. Default: the cache.")
_SPLIT = Flag("split", "NAME", "official (the default, where there is one) or 80/20.")
_IMAGE_SIZE = Flag("image_size", "N", "The side of the images in pixels. Default: to suit the data.")
_SEED = Flag("seed", "N", "Fixes all chance. Default: 0.")
_BATCH_SIZE = Flag("batch_size", "N", "Images a step. Default: 96.")
_DEVICE = Flag("device", "NAME", "auto (the default), cpu, cuda or cuda:N.")
_PRECISION = Flag("precision", "NAME", "auto (the default), float32, bfloat16 or float16.")

CHECK = (_DATA_DIR, _SPLIT)
DATA = (_DATASET, _DATA_DIR, _SPLIT, Flag("train_size", "N", "Train on a stratified subset of N images."), _SEED)
SHAPE = (
    Flag("dataset", "NAME|FOLDER", "Suit the networks to this data set. Default: the study's, or else CIFAR-10."),
    Flag("preset", "NAME", "A published generator; see nago list presets. Other flags change it."),
    *(_DATA_DIR, _SPLIT, _IMAGE_SIZE),
    Flag("channels", "N", "The channels of the images."),
    Flag("classes", "N", "The number of classes."),
    _SEED,
)
SEARCH = (
    Flag("output", "DIR", "The study's folder. Default: runs/search."),
    _IMAGE_SIZE,
    Flag("val_size", "N", "Training images set aside to score trials on. Default: a fifth, at most 5,000."),
    Flag("space", "NAME", "What to search; see nago list spaces. Default: hnag."),
    Flag("stages", "N", "The number of stages. Default: 3."),
    Flag("pin", "KEY=VALUE", "Fix a key of the space, such as mid_n=1.", repeats=True),
    Flag("range", "KEY=LOW..HIGH", "Change a key's range, such as top_n=3..6.", repeats=True),
    Flag("method", "NAME", "See nago list methods. Default: bohb."),
    Flag(
        "objective",
        "NAME",
        "To minimise: val_error (the default), a cost, latency or train_seconds.",
        repeats=True,
    ),
    Flag("limit", "COST=N", "Turn away networks over a counted cost, such as flops=1e9.", repeats=True),
    Flag("repeats", "N", "Score each generator by N different samples. Default: 1."),
    Flag("start_from", "DIR|KEY=VALUE,...", "Try these first: a study's best configs, or a config.", repeats=True),
    Flag("min_epochs", "N", "The smallest budget. Default: a quarter of the largest."),
    Flag("max_epochs", "N", "The largest budget. Default: 120."),
    Flag("eta", "X", "The factor between budgets. Default: 2."),
    Flag("budgets", "N,N,...", "The budgets in epochs, in place of the three flags above."),
    Flag("trials", "N", "Stop after N trainings, promotions included. Default: 100."),
    Flag("total_epochs", "N", "Stop before the budgets add up to more than N."),
    Flag("max_hours", "X", "Start no trial once trials have been running for this long."),
    Flag("keep_checkpoints", None, "Keep the weights of finished trials. Default: no."),
)
_LIKE_SEARCH = ("image_size", "val_size", "limit", "trials", "total_epochs", "max_hours", "keep_checkpoints")
REFINE = (
    Flag("output", "DIR", "The refinement's folder. Default: runs/refine."),
    Flag("method", "NAME", "delta-nas (the default), arch2vec-bo, arch2vec-rl; see nago list methods."),
    Flag("epochs", "N", "The budget of each trial. Default: the study's largest, or else 120."),
    Flag("trial", "ID", "Start from this trial of the study, not from the best."),
    Flag("pool", "N", "How many samples or variants there are to pick from. Default: 256."),
    Flag("max_params", "N", "The most parameters. Default: the limit that the start was sampled under."),
    Flag("objective", "NAME", "To minimise: val_error (the default), val_loss, a cost, latency or train_seconds."),
    Flag("repeats", "N", "Score each network by N trainings. Default: 1."),
    Flag("encoder", "FILE", "arch2vec: a pre-trained encoder. Default: pre-train one on the pool."),
    Flag("proxy", "NAME", "Delta-NAS: naswot (the default), zen (the published form's) or synflow."),
    Flag("pairs", "N", "Delta-NAS: the pairs of networks that the proxy scores. Default: 64; published form: 256."),
    *(flag for flag in SEARCH if flag.key in _LIKE_SEARCH),
)
ENGINE = (
    Flag("engine", "NAME", "Where training runs: inline (the default), local, slurm or dask."),
    Flag("parallel", "N", "Jobs at once. Default: one a GPU or core, 4 on Slurm, one a Dask worker."),
    Flag("trial_timeout", "TIME", "End a job that runs longer, such as 90s or 2h, and retry it."),
    Flag("retries", "N", "How often a lost job starts again. Default: 3."),
    Flag("per_gpu", "N", "local: jobs that share a GPU. Default: 1."),
    Flag("partition", "NAME", "slurm: the partition."),
    Flag("account", "NAME", "slurm: the account."),
    Flag("gpus", "[TYPE:]N", "slurm: GPUs for each job, usually 1. Default: none."),
    Flag("cpus", "N", "slurm: cores for each job."),
    Flag("mem", "SIZE", "slurm: memory for each job, such as 32G."),
    Flag("time", "TIME", "slurm: a job's time limit, in minutes, as 4h, or as Slurm writes it."),
    Flag("setup", "LINE", "slurm: a line of shell to run first, such as 'module load cuda'.", repeats=True),
    Flag("sbatch", "OPTION=VALUE", "slurm: any other option of sbatch, such as qos=long.", repeats=True),
    Flag("address", "ADDRESS", "dask: the scheduler, such as tls://10.0.0.5:8786."),
    Flag("tls_ca", "FILE", "dask: the certificate of the cluster's authority."),
    Flag("tls_cert", "FILE", "dask: this client's certificate."),
    Flag("tls_key", "FILE", "dask: this client's key, unless the certificate's file holds it."),
)
GENERATOR = (
    Flag("top", "MODEL", "The graph of cells, such as ws:n=8,k=5,p=0.6; see nago list graphs."),
    Flag("mid", "MODEL", "The graph of blocks in a cell, or none."),
    Flag("bottom", "MODEL", "The graph of operations in a block, or none."),
    Flag("max_params", "N", "The most parameters, such as 4e6 or 4M."),
    Flag("stage_ratios", "X,X,...", "Each stage's share of the cells. Default: 1,1,1."),
    Flag("channel_ratios", "X,X,...", "The stages' relative widths. Default: 1,2,4."),
    Flag("ops", "ODDS", "Operations, such as conv3x3=3,pool3x3=1. Default: conv3x3."),
    Flag("separable", "X", "The chance that a convolution is depthwise-separable. Default: 0."),
    *(
        Flag(f"{level}_merge", "ODDS", f"sum (the default), concat or attention at the {level} level, or their odds.")
        for level in ("top", "mid", "bottom")
    ),
    Flag("downsample", "NAME", "Between stages: pool (the default) or conv."),
    Flag("plugin", "FILE|MODULE", "Load graph models of your own.", repeats=True),
)
TRAIN = (
    Flag("config", "FILE", "A YAML file of these settings. Flags override it."),
    Flag("output", "DIR", "The run's folder, or the parent of several. Default: runs/final."),
    Flag("max_params", "N", "For samples of a study. Default: the study's."),
    Flag("image_size", "N", "For samples of a study. Default: to suit the data."),
    Flag("tensorboard", None, "Write logs for TensorBoard into the run's folder."),
    Flag("epochs", "N", "Default: 600, and 20 for digits."),
)
RECIPE = (
    _BATCH_SIZE,
    Flag("learning_rate", "X", "The peak rate. This and the next nine default to suit the data and the run's length."),
    Flag("warmup_epochs", "X", "The length of the linear warm-up."),
    Flag("momentum", "X", "SGD's momentum."),
    Flag("weight_decay", "X", "SGD's weight decay."),
    Flag("grad_clip", "X", "The largest norm of the gradient; 0 turns clipping off."),
    Flag("augment", "NAME", "none, flip, crop or photo."),
    Flag("cutout", "N", "The side of the square that is cut out, in pixels."),
    Flag("label_smoothing", "X", "The share of each label that is spread over all classes."),
    Flag("drop_path", "X", "The rate that DropPath rises to."),
    Flag("aux_weight", "X", "The weight of the auxiliary tower's loss."),
)
EXECUTION = (
    *(_DEVICE, _PRECISION),
    Flag("tuned", None, "--no-tuned runs the plain float32 reference."),
    Flag("compile", None, "Compile the fused steps. Default: where the run repays it."),
    Flag("low_memory", None, "Compute activations again in place of keeping them."),
    Flag("workers", "N", "The threads that decode photographs. Default: one a core."),
)
EVAL = (
    Flag("dataset", "NAME|FOLDER", "The data set to score on. Default: the one that the run trained on."),
    *(_DATA_DIR, _SPLIT, _DEVICE, _PRECISION),
)
BENCH = (
    Flag("generator", "NAME", "paper, median or large. Default: all three.", repeats=True),
    Flag("path", "NAME", "plain, uncompiled, tuned, low_memory or convolutions. Default: all.", repeats=True),
    Flag("batch_size", "N", "Default: 32 on a CPU, 96 on a GPU."),
    Flag("steps", "N", "The steps to time. Default: 3 on a CPU, 20 on a GPU."),
    Flag("max_params", "N", "Default: 4M."),
    *(_DEVICE, _PRECISION),
)
