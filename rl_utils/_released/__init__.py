"""All that exists only for copies of released scripts, and for files that earlier releases wrote.

Nobody needs to read this to understand the product. Only this package knows names from particular scripts.
"""
