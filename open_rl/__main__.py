import sys

from open_rl.cli import main

sys.exit(main())
