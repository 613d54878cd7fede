import os
from collections.abc import Mapping
from typing import ClassVar

__all__ = ["GlobalOptions"]

_VARIABLE = "CUTLASS_OPERATORS_USE_TVM_FFI"
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class GlobalOptions:
    """The Operator API's settings. There is one instance for the whole process."""

    __slots__ = ("use_tvm_ffi",)  # a misspelled setting is an error
    _instance: ClassVar["GlobalOptions | None"] = None

    use_tvm_ffi: bool
    """False hands tensors over by plain `__dlpack__`, which takes more host time and gives the same results."""

    def __new__(cls) -> "GlobalOptions":
        if cls._instance is None:
            text = os.environ.get(_VARIABLE, "").strip().lower() or "1"
            if text not in _FLAGS:
                raise ValueError(f"{_VARIABLE} must be one of {', '.join(_FLAGS)}, but is {text!r}")
            cls._instance = super().__new__(cls)
            cls._instance.use_tvm_ffi = _FLAGS[text]
        return cls._instance

    def save(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in self.__slots__}

    def restore(self, saved: Mapping[str, bool]) -> None:
        if set(saved) != set(self.__slots__):
            raise ValueError(f"GlobalOptions: restore takes what save returned, but is given the keys {list(saved)}")
        for name, value in saved.items():
            setattr(self, name, value)
