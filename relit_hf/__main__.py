"""For `python -m relit_hf`, which launchers such as `accelerate` need."""

from .cli.main import main

raise SystemExit(main())
