"""A search as a folder: its settings, its journal, and the loop that fills it."""

from nago.study.launch import create_study, resume, search
from nago.study.planning import plan_search
from nago.study.study import Study, load_study

__all__ = ["Study", "create_study", "load_study", "plan_search", "resume", "search"]
