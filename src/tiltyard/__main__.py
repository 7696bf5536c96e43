"""`python -m tiltyard`, which is the same as the `tiltyard` command."""

from tiltyard.cli.main import main

raise SystemExit(main())
