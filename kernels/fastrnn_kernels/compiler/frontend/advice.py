"""What a user can do about an obstacle to our kernels."""

# The first entry whose words the reason holds applies.
ADVICE = {
    "rounding_mode": "Divide, and then call floor or trunc",
    "no torch.complex": "Carry the real and the imaginary part",
    "do not round": "Leave the cast out",
    "cannot run inside": "Apply it only to the input or to an output, or write it with pointwise operators and sums",
    "independent of the rest": "Keep each row of the batch to itself, or make it smaller",
}


def with_advice(reason: str) -> str:
    return next((f"{reason} ({advice})" for words, advice in ADVICE.items() if words in reason), reason)
