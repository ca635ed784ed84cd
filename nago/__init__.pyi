from .architecture import Architecture, Costs, Node, stage_costs
from .architecture.drawing import draw
from .automatic.running import AutoResult, auto
from .baselines import register_model_source
from .benchmark import bench
from .benchmark.doctor import doctor
from .data import Dataset, Split, check_dataset, describe_dataset, load_dataset
from .data.array_format import ArrayFormat
from .data.batches import Batches
from .data.formats import Format
from .data.sources import register_format
from .engines import cancel
from .errors import ConfigError, NagoError, PluginError, SearchError, TrainingError
from .generators import (
    BA,
    BENCHMARK_GENERATORS,
    ER,
    PRESETS,
    WS,
    Chain,
    Complete,
    Generator,
    GraphModel,
    PluggedGenerator,
    PlusGenerator,
    check_graph_model,
    load_plugin,
    register_generator,
    register_graph_model,
    tunable,
)
from .inference.costs import count_costs
from .inference.export import export
from .inference.latency import measure_latency
from .inference.prediction import predict
from .jobs.fit_many import fit_many
from .methods import register_method
from .models.network import create_model
from .models.spec import ModelSpec
from .operations import register_operation
from .optimizers import Optimizer
from .refinement.darts_network import DartsNetwork
from .refinement.darts_task import Darts
from .refinement.delta import label_pairs
from .refinement.edits import Edit, apply_edits, list_edits
from .refinement.encoder import Encoder
from .refinement.predictor import ContextPredictor, DifferencePredictor
from .refinement.pretraining import pretrain_encoder
from .refinement.proxies import naswot, synflow, zen_score
from .reporting.hpbandster_logs import import_hpbandster
from .reporting.writing import Report, report
from .search_spaces.domain import SearchSpace
from .search_spaces.generators import generator_costs
from .searching.launch import create_study, search
from .searching.planning import plan_search
from .searching.refining import refine
from .searching.resuming import resume
from .searching.study import Study, load_study
from .settings import Execution, Recipe
from .tabular.nasbench import NasBench101, NasBench201, TransNasBench101
from .tabular.table import Table
from .targets import Target, register_target
from .targets.classes import Classes
from .targets.labels import Labels
from .targets.numbers import Numbers
from .train.evaluation import evaluate
from .train.fitting import Result, fit
from .train.weights import load_model
from .trial import Proposal, Score, State, Trial

__version__: str
__all__ = [
    "BA",
    "BENCHMARK_GENERATORS",
    "ER",
    "PRESETS",
    "WS",
    "Architecture",
    "ArrayFormat",
    "AutoResult",
    "Batches",
    "Chain",
    "Classes",
    "Complete",
    "ConfigError",
    "ContextPredictor",
    "Costs",
    "Darts",
    "DartsNetwork",
    "Dataset",
    "DifferencePredictor",
    "Edit",
    "Encoder",
    "Execution",
    "Format",
    "Generator",
    "GraphModel",
    "Labels",
    "ModelSpec",
    "NagoError",
    "NasBench101",
    "NasBench201",
    "Node",
    "Numbers",
    "Optimizer",
    "PluggedGenerator",
    "PluginError",
    "PlusGenerator",
    "Proposal",
    "Recipe",
    "Report",
    "Result",
    "Score",
    "SearchError",
    "SearchSpace",
    "Split",
    "State",
    "Study",
    "Table",
    "Target",
    "TrainingError",
    "TransNasBench101",
    "Trial",
    "apply_edits",
    "auto",
    "bench",
    "cancel",
    "check_dataset",
    "check_graph_model",
    "count_costs",
    "create_model",
    "create_study",
    "describe_dataset",
    "doctor",
    "draw",
    "evaluate",
    "export",
    "fit",
    "fit_many",
    "generator_costs",
    "import_hpbandster",
    "label_pairs",
    "list_edits",
    "load_dataset",
    "load_model",
    "load_plugin",
    "load_study",
    "measure_latency",
    "naswot",
    "plan_search",
    "predict",
    "pretrain_encoder",
    "refine",
    "register_format",
    "register_generator",
    "register_graph_model",
    "register_method",
    "register_model_source",
    "register_operation",
    "register_target",
    "report",
    "resume",
    "search",
    "stage_costs",
    "synflow",
    "tunable",
    "zen_score",
]
