"""The two orders of an (L, rows, columns) tensor, as `normalized_major_stride` and constraints spell them."""

__all__ = ["normalized_col_major", "normalized_row_major"]


def normalized_row_major() -> tuple[int, int, int]:
    return 0, 0, 1


def normalized_col_major() -> tuple[int, int, int]:
    return 0, 1, 0
