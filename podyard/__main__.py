from podyard.cli import main

raise SystemExit(main())
