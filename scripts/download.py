"""Put models in the Hub's cache, for a run that will have no network. Usage: download.py NAME ..."""

import sys

from framework.errors import InputError
from framework.sources import find_model, quiet_transformers

if __name__ == "__main__":
    quiet_transformers()
    try:
        for name in sys.argv[1:]:
            print(find_model("model", name).folder)
    except InputError as error:
        sys.exit(f"Error: {error}")
