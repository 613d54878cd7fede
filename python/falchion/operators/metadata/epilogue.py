from falchion.operators.arguments import EpilogueArguments, RuntimeArguments
from falchion.operators.status import Status

__all__ = ["EpilogueMetadata"]


class EpilogueMetadata:
    """The epilogue that an operator was found for. Falchion's operators take any other too.

    It keeps no tensor alive, since operators are cached for much longer than their arguments.
    """

    def __init__(self, epilogue_args: EpilogueArguments) -> None:
        self.epilogue_fn = epilogue_args.epilogue_fn
        self.parameter_names = epilogue_args.parameter_names
        self.transports = {
            name: type(hint)(None, hint.via, hint.num_bits_per_copy) for name, hint in epilogue_args.transports.items()
        }

    @classmethod
    def from_args(cls, args: EpilogueArguments) -> "EpilogueMetadata":
        return cls(args)

    def supports(self, args: RuntimeArguments) -> Status:
        return Status.success()
