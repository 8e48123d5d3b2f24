"""Files on disk: atomic writes, the archive format, the run folder and its saved flags."""
