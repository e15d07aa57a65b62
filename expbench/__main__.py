import sys

from expbench.cli import main

sys.exit(main())
