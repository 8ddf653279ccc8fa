"""Random constraints, and a check of a caption against them that shares no code with raycap's."""

import re


def random_constraints(rng, words, prefixes):
    """`words` may be banned or required. No prefix may hold one."""
    banned, *required = rng.sample(words, rng.randint(2, 3))
    given = {"max_chars": rng.randint(45, 60), "ban": [banned], "require": required}
    given["prefix"] = rng.choice(prefixes)
    return {name: given[name] for name in rng.sample(sorted(given), rng.randint(1, 4))}


def assert_meets(text, max_chars=10_000, ban=(), require=(), prefix=""):
    def has(phrase):
        return re.search(rf"(?<![^\W_]){re.escape(phrase)}(?![^\W_])", text, re.IGNORECASE)

    assert len(text) <= max_chars and text.startswith(prefix), text
    assert all(map(has, require)) and not any(map(has, ban)), text
