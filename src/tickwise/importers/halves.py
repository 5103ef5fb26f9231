"""Why a model that computes in half precision cannot always be computed in float32 instead."""

from tickwise.errors import Refusal, unsupported


def rounds_on_purpose(dtype: object) -> Refusal:
    return unsupported(
        f"rounds to {dtype}, which tickwise would leave out since it computes in float32",
        "remove the cast, so that this step stays in float32",
    )


def counts(dtype: object) -> Refusal:
    return unsupported(
        f"holds positions, integers or running totals in {dtype}, which cannot count far, "
        "so float32 would give another answer",
        "keep them in float32, or use the model's float32 version, as with `model.float()`",
    )
