"""Turning what earlier releases stored into what today's code takes. Nobody needs it to understand the product."""
