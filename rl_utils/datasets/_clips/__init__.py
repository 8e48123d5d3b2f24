"""Our format for Atari data, `.clips`, and reading any Atari data at random. `docs/formats.md` describes the file."""
