import sys

from fuser.tools.cli.main import main

sys.exit(main())
