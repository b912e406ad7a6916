import os
import sys

# `python -m` puts the working directory first on the import path, where a user's engine.py would hide ours.
if os.getcwd() != os.path.dirname(os.path.dirname(os.path.realpath(__file__))):
    sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]

from trainer.cli import main

main()
