import sys

from bench.cost.command import main

sys.exit(main())
