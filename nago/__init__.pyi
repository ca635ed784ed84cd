from .architecture.drawing import draw
from .architecture.network import Architecture, Costs, stage_costs
from .architecture.plan import Node, register_operation
from .core.errors import ConfigError, NagoError, PluginError, SearchError, TrainingError
from .core.trial import Proposal, Score, State, Trial
from .data.batches import Batches
from .data.dataset import Dataset
from .data.formats.arrays import ArrayFormat
from .data.formats.base import Format
from .data.loader import check_dataset, describe_dataset, load_dataset, register_format
from .data.split import Split
from .engines.dispatch import cancel
from .generators.edits import Edit, apply_edits, list_edits
from .generators.generator import BENCHMARK_GENERATORS, PRESETS, Generator
from .generators.graphs import BA, ER, WS, Chain, Complete, GraphModel, check_graph_model, register_graph_model, tunable
from .generators.on_trunk import TrunkGenerator
from .generators.plugins import PluggedGenerator, load_plugin, register_generator
from .generators.plus import PlusGenerator
from .inference.bench import bench
from .inference.costs import count_costs
from .inference.doctor import doctor
from .inference.evaluation import evaluate
from .inference.export import export
from .inference.latency import measure_latency
from .inference.prediction import predict
from .methods.base import Optimizer
from .methods.registry import register_method
from .models.baselines import register_model_source
from .models.network import create_model
from .models.proxies import naswot, synflow, zen_score
from .models.spec import ModelSpec
from .papers.cells import NasBench101, NasBench201, TransNasBench101
from .papers.darts import Darts, DartsNetwork
from .papers.delta_nas import ContextPredictor, DifferencePredictor, label_pairs
from .papers.encoder import Encoder, pretrain_encoder
from .pipeline.auto import AutoResult, auto
from .pipeline.conditions import Conditions
from .pipeline.families import Candidate, Family, register_family
from .pipeline.fit_many import fit_many
from .reporting.hpbandster import import_hpbandster
from .reporting.report import Report, report
from .search_spaces.domain import SearchSpace
from .search_spaces.spaces import generator_costs
from .settings.recipe import Recipe
from .settings.training import Execution
from .study.driver import create_study, search
from .study.planning import plan_search
from .study.refining import refine
from .study.resuming import resume
from .study.study import Study, load_study
from .study.tables import Table
from .targets.base import Target, register_target
from .targets.classes import Classes
from .targets.labels import Labels
from .targets.numbers import Numbers
from .train.fit import Result, fit
from .train.storage import load_model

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
    "Candidate",
    "Chain",
    "Classes",
    "Complete",
    "Conditions",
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
    "Family",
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
    "TrunkGenerator",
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
    "register_family",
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
