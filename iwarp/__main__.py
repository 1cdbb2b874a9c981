import sys

from iwarp._cli import main

sys.exit(main())
