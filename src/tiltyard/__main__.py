from tiltyard.cli.main import main

raise SystemExit(main())
