from stillsane.cli import main

raise SystemExit(main())
