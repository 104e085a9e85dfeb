"""The case files import `casedef` by its bare name, so that `run.py` can take them from any folder."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent))
