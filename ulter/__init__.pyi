# The public names. Type checkers read this file, and so does __init__.py when it runs.
# Each name needs an example in docs/api.md.

from .bias.bias import Bias as Bias
from .bias.calibration import calibrate as calibrate
from .bias.labels import labels as labels
from .bias.planner import plan as plan
from .errors import CalibrationError as CalibrationError
from .errors import DataError as DataError
from .errors import SettingsError as SettingsError
from .errors import UlterError as UlterError
from .evaluation.gate import compare as compare
from .evaluation.online import judge_online as judge_online
from .evaluation.verdict import Verdict as Verdict
from .logs.log import ClickLog as ClickLog
from .logs.read import read_log as read_log
from .ranking.model.ranker import Ranker as Ranker
from .ranking.svm.estimator import PropensitySVMRank as PropensitySVMRank
from .ranking.training import train as train
from .service.reranker import Reranker as Reranker
from .sources.letor import read_letor as read_letor
from .sources.letor import read_proprank as read_proprank
from .sources.letor import write_proprank as write_proprank
from .studies import study as study

__version__: str
