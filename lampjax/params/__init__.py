"""Declarations of weights, the Registry that holds their values, Scopes and Modules."""

from lampjax.params.module import Module
from lampjax.params.parameter import Buffer, LookupParameter, Parameter
from lampjax.params.protocol import Params
from lampjax.params.registry import Registry
from lampjax.params.scope import Scope
from lampjax.params.sharding import Sharding

__all__ = [
    "Buffer",
    "LookupParameter",
    "Module",
    "Parameter",
    "Params",
    "Registry",
    "Scope",
    "Sharding",
]
