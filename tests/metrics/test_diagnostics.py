from raycap.metrics.coco_eval import TagFinder, tag_counts


def test_plurals_people_and_longer_tags_are_found():
    find = TagFinder(["dog", "hot dog", "butterfly", "people", "bench", "grass"])
    assert find("Two butterflies and hot dogs on benches.") == {"butterfly", "hot dog", "bench"}
    assert find("a girl's dog on the grass") == {"people", "dog", "grass"}
    assert TagFinder(["trees", "person"])("Two women and a tree") == {"trees", "person"}


def test_named_and_invented_objects_are_counted_once_each():
    captions = ["a dog, a dog and a tree", "two cats", "a tree"]
    counts = tag_counts(captions, [["dog", "cat", "sun"], ["cats"], []], known=["tree"])
    assert counts["tags.named"].tolist() == [[1, 3], [1, 1], [0, 0]]
    assert counts["tags.invented"].tolist() == [[1, 2], [0, 1], [0, 0]]
    assert counts["tags.invented_per_caption"].sum(0).tolist() == [1, 2]
