"""Importers: each turns one kind of model into an offline graph."""
