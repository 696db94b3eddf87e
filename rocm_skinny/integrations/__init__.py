"""Hooks into other libraries. None of them is imported until it is used."""
