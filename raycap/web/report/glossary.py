"""What each score in the report and the model card means, for a reader who is new to captioning."""

MEANINGS = {
    "CIDEr": (
        "Measures how many phrases a caption shares with its image's reference captions, with "
        "rare phrases counting most. It is 0 if they share none, and 10 for an exact copy of the "
        "only reference."
    ),
    "BLEU-1": "The share of the captions' words that are in a reference, from 0 to 1.",
    "BLEU-2": "Like BLEU-1, but runs of two words must match too.",
    "BLEU-3": "Like BLEU-1, but runs of up to three words must match too.",
    "BLEU-4": (
        "Measures how many of the captions' runs of one to four words are in a reference, from 0 "
        "to 1."
    ),
    "METEOR": "Matches words with those of a reference, stems and synonyms included, from 0 to 1.",
    "ROUGE-L": (
        "Measures the longest series of words that a caption and a reference have in the same "
        "order, from 0 to 1."
    ),
    "SPICE": (
        "Compares the objects, attributes and relations that a caption and its references "
        "mention, from 0 to 1."
    ),
    "Pairs": (
        "Measures how well a caption's pairs of an attribute and an object, such as “red shirt”, "
        "match those of its references, from 0 to 1."
    ),
    "CIDEr+Pairs": (
        "Adds two scores: CIDEr, for the phrases that a caption shares with its references, and "
        "Pairs, for giving things the right attributes, as in “red shirt”."
    ),
}
