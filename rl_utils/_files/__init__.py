"""Files on disk: atomic writes, the archive, snapshots of live objects, locks, and telling what a file is."""
