"""`packtrain train` whose ranks run a function of `tests.support.entries`: python -m ... FUNCTION RECIPE"""

import functools
import sys

from packtrain.cli.main import main
from packtrain.sdk import training

training.run_training = functools.partial(training.run_training, entry=f"tests.support.entries:{sys.argv[1]}")
sys.argv[1] = "train"
main()
