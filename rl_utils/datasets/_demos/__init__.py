"""Our format for robot data, `.demos`. `docs/formats.md` describes the file."""
