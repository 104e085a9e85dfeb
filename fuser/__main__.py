import sys

from fuser.cli.main import main

sys.exit(main())
