from falchion.cli import main

raise SystemExit(main())
