"""The structs that step.c and draw.c read, field for field. Those files say what each field is."""

from ctypes import Structure, c_float, c_long, c_void_p
from typing import Any


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Part(Structure):
    """One matrix of a `Linear`."""

    _fields_ = (("weight", c_void_p), ("outputs", c_long))


class Linear(Structure):
    """Linear layers that read one input."""

    _fields_ = (*_fields(c_long, "arithmetic inputs outputs"), ("bias", c_void_p), ("parts", Part * 3))


class Layer(Structure):
    """One layer's weights and its cache."""

    _fields_ = (
        *_fields(c_void_p, "attention_norm q_norm k_norm attention_out_norm mlp_norm mlp_out_norm"),
        *_fields(Linear, "qkv attention_out gate_up down"),
        *_fields(c_void_p, "cosines sines"),
        *_fields(c_long, "rotated window"),
        *_fields(c_void_p, "keys values"),
    )


class Model(Structure):
    """A whole decoder."""

    _fields_ = (
        ("layers", c_void_p),
        *_fields(c_long, "layer_count length gelu"),
        ("final_norm", c_void_p),
        ("head", Linear),
        *_fields(c_float, "scale epsilon"),
    )


class Draw(Structure):
    """How one row's token is drawn, and then which it was."""

    _fields_ = (
        *_fields(c_void_p, "uniform generator allowed seen"),
        *_fields(c_long, "seen_count top_k measure"),
        *_fields(c_float, "temperature top_p min_p penalty"),
        ("token", c_long),
        *_fields(c_float, "logprob entropy"),
    )
