from raycap.text.chunker import Features


def test_features_are_the_strings_that_stored_chunkers_know():
    words, rows = Features({"a": "article"})(["A", "dog", ",", "running", "."])
    assert words == ["a", "dog", "running"]
    assert len(rows) == 3
    assert b"|".join(rows[1]) == (
        b"w=dog|k=other|s3=^dog|s2=og|p3=dog|w-2=<s>|k-2=<s>|w-1=a|s-1=^a|w+1=<pause>|s+1=se>|"
        b"w+2=running|k+2=-ing|ww-=a dog|ww+=dog <pause>|kk-=article other|kk+=other <pause>|"
        b"kkk=article other <pause>"
    )
