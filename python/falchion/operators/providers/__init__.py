"""Providers hold classes of operators, and a search asks each of them in turn."""

from falchion.operators.providers._builtin import FalchionProvider
from falchion.operators.providers.provider import Provider, available_providers, register_provider

__all__ = ["CuTeDSLProvider", "FalchionProvider", "Provider", "available_providers", "register_provider"]

CuTeDSLProvider = FalchionProvider
"""CUTLASS's name for the provider that comes with the library."""
