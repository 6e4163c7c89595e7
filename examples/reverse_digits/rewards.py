"""The reward of train_configs/debug_grpo.toml. It would serve TRL's GRPOTrainer as it is."""


def right_digits(completions, answer, **_):
    """The share of the answer's digits that are in their place."""
    return [
        sum(found == wanted for found, wanted in zip(text, digits)) / len(digits)
        for text, digits in zip(completions, answer)
    ]
