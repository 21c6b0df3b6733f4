"""`python -m madgpu` is the `madgpu` command."""

import sys

from madgpu.client.cli import main

sys.exit(main())
