"""`python -m madgpu` is the `madgpu` command."""

import sys

from madgpu.cli.main import main

sys.exit(main())
