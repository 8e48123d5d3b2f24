"""Codecs and plumbing shared by the scripts in `cleanrl_compressed`. No algorithm lives here."""
