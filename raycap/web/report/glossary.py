"""What each score in the report and the model card means, for a reader who is new to captioning."""

MEANINGS = {
    "CIDEr": (
        "CIDEr counts the phrases that a caption shares with its references, and rare ones count "
        "most. It is 0 if they share none, and 10 if all are the same."
    ),
    "BLEU-1": "BLEU-1 is the share of the captions' words that are in a reference, from 0 to 1.",
    "BLEU-2": "BLEU-2 is like BLEU-1, but also matches runs of two words.",
    "BLEU-3": "BLEU-3 is like BLEU-1, but matches runs of up to three words.",
    "BLEU-4": (
        "BLEU-4 measures how many of the captions' runs of one to four words are in a reference, "
        "from 0 to 1."
    ),
    "METEOR": (
        "METEOR matches words with those of a reference, stems and synonyms included, from 0 to 1."
    ),
    "ROUGE-L": (
        "ROUGE-L measures the longest series of words that a caption and a reference have in the "
        "same order, from 0 to 1."
    ),
    "SPICE": (
        "SPICE compares the objects, attributes and relations that a caption and its references "
        "mention, from 0 to 1."
    ),
    "Pairs": (
        "Pairs measures how well a caption's pairs of an attribute and an object, such as “red "
        "shirt”, match those of its references, from 0 to 1."
    ),
    "CIDEr+Pairs": (
        "CIDEr+Pairs adds two scores: CIDEr, for the phrases that a caption shares with its "
        "references, and Pairs, for giving things the right attributes, as in “red shirt”."
    ),
}
