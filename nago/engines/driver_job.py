"""The program of a detached driver: JOBS_FOLDER."""

import sys
from pathlib import Path

from nago.engines.driver import main

if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
