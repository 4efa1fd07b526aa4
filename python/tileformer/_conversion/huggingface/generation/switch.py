"""Sending one look-up of a model's attention implementation to ours, and no more.

A model asks its cache for sizes and then looks up a mask function. It hands its cache the new keys
and then looks up an attention function. Both go by a name in its config. So the cache puts our name
there, and the function that is found puts the model's own back. Between calls, a model bears no
trace of a cache, and a cache needs no reference to a model, which a copy or a pickle would break.
"""

import threading
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from .callers import IMPLEMENTATION

NAME = "tileformer_cache"


class _Switch(NamedTuple):
    config: Any
    own: str | None  # the name that it had
    purpose: object
    thread: int


_lock = threading.Lock()
_switches: dict[int, _Switch] = {}  # by thread. Several may have switched one config
# A graph begins and ends its switch while it is traced, so this is empty unless it breaks between.
_in_graph: list[_Switch] = []


def own_implementation(config: Any) -> str | None:
    with _lock:
        return _own_implementation(config)


def prepare(config: Any, purpose: object) -> _Switch | None:
    """For a graph, which sees only what the public setter does. None if that would reach others."""
    if any(getattr(config, name, None) is not None for name in config.sub_configs):
        return None
    return _Switch(config, own_implementation(config), purpose, threading.get_ident())


def begin_in_graph(prepared: _Switch) -> None:
    _in_graph.append(prepared)
    prepared.config._attn_implementation = NAME


def is_in_graph() -> bool:
    return len(_in_graph) > 0


def begin(config: Any, purpose: object = None) -> None:
    end()
    with _lock:
        thread = threading.get_ident()
        _switches[thread] = _Switch(config, _own_implementation(config), purpose, thread)
        _state(config)[IMPLEMENTATION] = NAME


def end() -> object:
    """Ends this thread's switch, if it has one, and returns its purpose.

    One that an interrupt left behind lasts until the model's next call, which is served as usual.
    """
    if _in_graph and (is_dynamo_compiling() or _in_graph[-1].thread == threading.get_ident()):
        traced = _in_graph.pop()
        traced.config._attn_implementation = traced.own
        return traced.purpose
    with _lock:
        switch = _switches.pop(threading.get_ident(), None)
        if switch is None:
            return None
        is_needed = any(other.config is switch.config for other in _switches.values())
        if not is_needed and (state := _state(switch.config))[IMPLEMENTATION] == NAME:
            state[IMPLEMENTATION] = switch.own
        return switch.purpose


def _state(config: Any) -> dict[str, Any]:
    """`vars`, without a config's own look-up of attributes, which is slow."""
    return object.__getattribute__(config, "__dict__")


def _own_implementation(config: Any) -> str | None:
    name = getattr(config, IMPLEMENTATION, NAME)
    if name != NAME:
        return name
    switches = *_switches.values(), *_in_graph
    return next((switch.own for switch in switches if switch.config is config), NAME)
