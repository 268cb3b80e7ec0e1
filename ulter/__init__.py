"""Unbiased learning to rank from click logs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ulter.errors import CalibrationError, DataError, SettingsError, UlterError

if TYPE_CHECKING:
    from ulter.bias.bias import Bias
    from ulter.bias.calibration import calibrate
    from ulter.bias.planner import plan
    from ulter.evaluation.gate import compare
    from ulter.evaluation.online import judge_online
    from ulter.evaluation.verdict import Verdict
    from ulter.logs.log import ClickLog
    from ulter.logs.read import read_log
    from ulter.ranking.model.ranker import Ranker
    from ulter.ranking.svm.estimator import PropensitySVMRank
    from ulter.ranking.training import train
    from ulter.sources.letor import read_letor, read_proprank, write_proprank
    from ulter.studies import study

__version__ = "0.1.0"
__all__ = [
    "Bias",
    "CalibrationError",
    "ClickLog",
    "DataError",
    "PropensitySVMRank",
    "Ranker",
    "SettingsError",
    "UlterError",
    "Verdict",
    "calibrate",
    "compare",
    "judge_online",
    "plan",
    "read_letor",
    "read_log",
    "read_proprank",
    "study",
    "train",
    "write_proprank",
]

# Imported on first use, so that `ulter --help` is quick and `ulter.serving` loads no NumPy.
_HOMES = {
    "Bias": "bias.bias",
    "calibrate": "bias.calibration",
    "plan": "bias.planner",
    "compare": "evaluation.gate",
    "judge_online": "evaluation.online",
    "Verdict": "evaluation.verdict",
    "read_letor": "sources.letor",
    "read_proprank": "sources.letor",
    "write_proprank": "sources.letor",
    "ClickLog": "logs.log",
    "read_log": "logs.read",
    "Ranker": "ranking.model.ranker",
    "PropensitySVMRank": "ranking.svm.estimator",
    "train": "ranking.training",
    "study": "studies",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ulter' has no attribute {name!r}")
    return getattr(import_module(f"ulter.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
