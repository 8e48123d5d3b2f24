"""What a user sees: the terminal, plots, and text that is escaped for them."""
